"""The demo: a practice remote, and a part for each app that gives it something to do.

A part is a module with three functions:

- `install()` registers what the cluster needs, and runs in every process;
- `start(url)` sets its rows up, given the practice remote's URL;
- `step()` makes a second's sample traffic.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from outbox.engine.db import meanwhile
from outbox.site.demo import casino, messages
from outbox.site.demo.practice import remote

PARTS = (messages, casino)


def install() -> None:
    for part in PARTS:
        part.install()


@contextmanager
def running() -> Iterator[None]:
    with remote.receiver:
        for part in PARTS:
            part.start(remote.receiver.url)
        with meanwhile(lambda: [part.step() for part in PARTS], every=1):
            yield
