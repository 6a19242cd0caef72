"""Generates TileLang kernels, finds those that a compiler gets wrong, and shrinks them into case files."""
