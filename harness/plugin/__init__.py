"""The pytest plugin, which pytest_kernel_golden.py imports where it is wanted."""

pytest_plugins = ["pytest_kernel_golden"]
