"""Makes cells of the launches in ordinary tests. They meet the judge and the store of all other cells."""
