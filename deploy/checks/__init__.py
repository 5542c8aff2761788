"""The parts of deploy/check.py. Each has `TOOLS` and `check(work, options)`."""
