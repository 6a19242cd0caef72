"""Worker processes that may die. They know no backend."""
