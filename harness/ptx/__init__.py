"""Reads PTX, and simulates it on the CPU. docs/simulator.md says what it knows, and machine.py is the way in."""
