"""Log events: a stable name, structured fields, and the correlation id of the run they belong to."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("waybill")
correlation_id: ContextVar[str] = ContextVar("correlation_id", default="")


@contextmanager
def correlated() -> Iterator[None]:
    token = correlation_id.set(secrets.token_hex(8))
    try:
        yield
    finally:
        correlation_id.reset(token)


def _event(level: int, name: str, fields: dict[str, object], *, exc_info: BaseException | bool = False) -> None:
    if not logger.isEnabledFor(level):
        return
    if correlation_id.get():
        fields["correlation_id"] = correlation_id.get()
    # repr() keeps a remote's or a user's text on one line.
    line = " ".join([name, *(f"{key}={value!r}" for key, value in fields.items())])
    logger.log(level, "%s", line, exc_info=exc_info, extra={"event": name, "fields": fields}, stacklevel=3)


def info(name: str, /, **fields: object) -> None:
    _event(logging.INFO, name, fields)


def warning(name: str, /, **fields: object) -> None:
    _event(logging.WARNING, name, fields)


def exception(name: str, error: BaseException | None = None, /, **fields: object) -> None:
    """Log the traceback of `error`, or of the exception that is being handled."""
    _event(logging.ERROR, name, fields, exc_info=error or True)
