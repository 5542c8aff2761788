"""The two promises: a program written against a release keeps working, and what it stored still opens.

`releases/VERSION/` holds a release's public surface and pickles that it made. Never edit such a folder.
At a new release, add one with `python -m tests.promises`. State folders are in tests/server/test_format.py.
"""

from pathlib import Path

RELEASES = Path(__file__).parent / "releases"
