"""Escrow's kinds of work. A poll makes the rows that it lists due, and the other two kinds process them.

Each has its own breaker, so polls that succeed say nothing about claims that fail.
"""

from escrow.kinds import crossings, orders, polls  # noqa: F401
