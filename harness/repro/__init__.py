"""Standalone scripts that show a fault, for an upstream report."""
