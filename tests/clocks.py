"""A clock that a loaded machine cannot move. A test module or a conftest takes it with `clock = clocks.clock`."""

import itertools
import time

import pytest
import time_machine


@pytest.fixture(autouse=True)
def clock():
    """It moves by `clock.shift(seconds)`, and by two microseconds at each reading, so that later is still later.

    On a running clock, a stall of a few seconds would end a backoff, a debounce or a lease in the middle of a test.
    """
    with time_machine.travel(time.time(), tick=False) as traveller:
        stopped, nanoseconds = traveller.time_ns, itertools.count(step=2000)
        traveller.time_ns = lambda: stopped() + next(nanoseconds)
        yield traveller
