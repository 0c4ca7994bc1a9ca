"""The command line, with claims in a bucket that run out after a second."""

from turnout.base import locks
from turnout.cli import main

locks.LEASE_SECONDS = 1
main()
