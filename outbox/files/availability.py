"""Whether a drive can be used, and what a back end's failure says about that."""

from outbox.core.english import gettext_noop
from outbox.engine import executor
from outbox.engine.kinds import registry
from outbox.engine.results import Failure, Result
from outbox.files.backends.base import Backend, BadSource, Failed, Full, LocalFault, Offline, Throttled
from outbox.models import Remote

# Seconds for which a drive is sent nothing when it is full, and when it says "slow down" without a Retry-After.
FULL_PAUSE = 60
THROTTLED_PAUSE = 5
_FULL = gettext_noop("The drive is full: {error}", error="")


def check_root(backend: Backend) -> None:
    """Raise unless the drive is there. Without its root, everything else would seem to have been deleted."""
    root = backend.stat("")
    if root is None or not root.is_folder:
        raise Offline(gettext_noop("There is no folder at the drive's URL"))


def diagnose(backend: Backend, error: Failed) -> Failed:
    """Confirm an outage at the root. One operation that always times out must not stop the whole drive."""
    if not isinstance(error, Offline) or _is_conclusive(error):
        return error
    try:
        check_root(backend)
    except Failed as at_root:
        return at_root if _is_conclusive(at_root) else error
    return Throttled(str(error), retry_after=THROTTLED_PAUSE) if isinstance(error, Throttled) else Failed(str(error))


def _is_conclusive(error: Failed) -> bool:
    return isinstance(error, LocalFault) or error.retry_after is not None


def result_of(error: Failed) -> Result:
    if isinstance(error, Full):
        return Result(failure=Failure.OUTAGE, error=f"{_FULL}{error}", retry_after=FULL_PAUSE)
    if isinstance(error, LocalFault | BadSource):
        return Result(failure=Failure.LOCAL if isinstance(error, LocalFault) else Failure.INTERNAL, error=str(error))
    failure = Failure.OUTAGE if isinstance(error, Offline) else Failure.REJECTED
    return Result(failure=failure, error=str(error), retry_after=error.retry_after)


def report(remote: Remote, error: Exception) -> None:
    """Record an outage that was met outside the executor, so that other reads do not wait for a hanging remote."""
    result = result_of(error if isinstance(error, Failed) else Offline(str(error)))
    if result.retry_after is not None or (result.failure is Failure.OUTAGE and not remote.is_down):
        executor.report(registry["files"], remote, result)


def is_full(remote: Remote) -> bool:
    return remote.is_waiting and remote.last_error.startswith(_FULL)


def is_throttled(remote: Remote) -> bool:
    """Whether it has asked to be left alone. A full drive has not, and can still be read and cleaned up."""
    return remote.is_waiting and not is_full(remote)
