"""Results for people: tallies, pages, diffs and reproductions."""
