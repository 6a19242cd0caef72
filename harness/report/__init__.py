"""Results for people: tallies, pages and diffs."""
