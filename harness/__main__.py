"""`python -m harness` is `golden`."""

from harness.cli import main

if __name__ == "__main__":
    main(prog_name="golden")
