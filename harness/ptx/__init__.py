"""Reads PTX, and evaluates it on the CPU for kernels whose threads do not communicate."""
