"""The same cells across releases or commits."""
