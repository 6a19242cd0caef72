"""Lets a bare checkout run its cases where the package is not installed."""

pytest_plugins = ["harness.plugin"]
