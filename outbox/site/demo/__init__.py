"""The demo: a fake remote, and a part for each app that generates sample work.

A part is a module with three functions:

- `install()` registers what the cluster needs, and runs in every process;
- `start(url)` sets its rows up, given the fake remote's URL, and may return a context manager that
  stays open while the demo runs;
- `step()` makes a second's sample traffic.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from outbox.core.connections import meanwhile
from outbox.site.demo import casino, documents, files, messages, modules, webhooks
from outbox.site.demo.fakes import remote

# The first declares the fake remote.
PARTS: list[Any] = [messages, casino, modules, files, documents, webhooks]


def install() -> None:
    for part in PARTS:
        part.install()


@contextmanager
def running() -> Iterator[None]:
    with remote.receiver, ExitStack() as stack:
        for part in PARTS:
            stack.enter_context(part.start(remote.receiver.url) or nullcontext())
        with meanwhile(lambda: [part.step() for part in PARTS], every=1):
            yield
