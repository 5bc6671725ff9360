"""Access hooks, which the application registers to allow or deny each operation."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from outbox.core import log
from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.text import dotted_name
from outbox.files.models import Node, PendingOp

Hook = Callable[[PendingOp, Node], object]
H = TypeVar("H", bound=Hook)

hooks: dict[str, Hook] = {}
# Marks the result of an operation that a hook has denied.
DENIED = object()


def access_hook(hook: H) -> H:
    """Decorate `hook(operation, node)`, which returns whether the operation may touch that node now.

    For a rename it is also asked about the folder that the node leaves, and the one that it goes to.
    """
    hooks[dotted_name(hook)] = hook
    return hook


def denial(op: PendingOp, nodes: Iterable[Node]) -> str:
    """Return why the operation may not run now, or "" if it may."""
    for node in nodes:
        for name, hook in hooks.items():
            try:
                with borrow():
                    if not hook(op, node):
                        return gettext_noop("{name} denies access to /{path}", name=name, path=node.path)
            except Exception as error:
                text = gettext_noop("{name} raised {type}", name=name, type=type(error).__name__)
                # The hook is called again every few seconds, so log each error only once.
                if text != op.last_error:
                    log.exception("files.hook_failed", hook=name)
                return text
    return ""
