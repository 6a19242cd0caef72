"""The pytest plugin, which pytest_kernel_golden.py imports where it is wanted.

A conftest.py may list it after that: PYTEST_DONT_REWRITE.
"""

pytest_plugins = ["pytest_kernel_golden"]
