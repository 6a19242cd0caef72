"""Lets a bare checkout run its cases where the package is not installed."""

pytest_plugins = ["pytest_kernel_golden"]
