"""Which jobs need a run now. An idle cluster asks all day, so the answer must be very cheap."""

import time
from collections.abc import Callable
from datetime import datetime

from outbox.core import clock, db, jobs
from outbox.core.jobs import Job
from outbox.engine.listener import Listener, notify
from outbox.models.heartbeat import Heartbeat

# Seconds before a job is handed out again: normally, and if its last run never started.
HAND_OUT_GAP = 0.1
HAND_OUT_LOST = 3.0
# Seconds before a commit is looked into. The drain hears of it too, and on few cores the look would delay its message.
AFTER_COMMIT = 0.01
# Seconds between looks while a job is running, since its run may end, or create rows, without a notification.
WHILE_RUNNING = 0.2
# Seconds between asking the jobs for work, while notifications work and none has arrived.
ASK_ANYWAY = 3.0
# The most seconds before a change to a schedule is noticed.
READ_SCHEDULES = 3.0
# Seconds between polls of SQLite. Messages do not wait for this, since their run listens for itself.
POLL_EVERY = 0.025


class Scheduler:
    def __init__(self, tick: Callable[[], datetime | None]) -> None:
        """`tick` requests the runs whose schedule is due, and returns when the next is."""
        self._tick = tick
        self.listener = Listener(POLL_EVERY)
        # When each job was last handed out, and when its run before that had started.
        self._handed_out: dict[str, tuple[float, datetime | None]] = {}
        # A cache of when each job is next due, and the heartbeats as they were when it was filled.
        self._due_at: dict[str, datetime | None] = {}
        self._beats: list[datetime | None] = []
        # By the monotonic clock: the last look, and the next look, tick and emptying of the cache.
        self._looked_at = self._look_at = self._tick_at = self._ask_at = 0.0

    def wait(self, seconds: float) -> None:
        """Sleep until something has been committed or falls due, for `seconds` at most."""
        if self.listener.wait(min(max(self._look_at - time.monotonic(), 0), seconds)):
            self._ask_at = 0.0
            if not self.listener.is_proven:
                # It has just connected.
                notify()
            time.sleep(AFTER_COMMIT)
        # However often the application commits, the jobs are asked only a few times a second.
        time.sleep(max(self._looked_at + HAND_OUT_GAP - time.monotonic(), 0))

    def hand_out(self) -> list[Job]:
        self._looked_at = now = time.monotonic()
        if now >= self._tick_at:
            self._tick_at = min(_monotonic(self._tick()), now + READ_SCHEDULES)
        heartbeats = Heartbeat.of_every_job()
        on_demand = [heartbeat for heartbeat in heartbeats if not jobs.registry[heartbeat.job].is_resident]
        is_running = any(heartbeat.is_in_flight for heartbeat in on_demand)
        before, self._beats = self._beats, [heartbeat.beat_at for heartbeat in on_demand]
        if is_running or before != self._beats or now >= self._ask_at or not self.listener.is_proven:
            self._due_at.clear()
            self._ask_at = now + ASK_ANYWAY
        chosen = [each for each in heartbeats if self._may_hand_out(each) and (each.requested or self._is_due(each))]
        # This is recorded last, because nothing is handed out if a query above fails.
        self._handed_out |= {heartbeat.job: (now, heartbeat.started_at) for heartbeat in chosen}
        due_times = [at for name, at in self._due_at.items() if at and at > clock.now()]
        self._look_at = min(self._tick_at, self._ask_at, *map(_monotonic, due_times))
        if is_running or chosen:
            self._look_at = min(self._look_at, now + WHILE_RUNNING)
        return [jobs.registry[heartbeat.job] for heartbeat in chosen]

    def _may_hand_out(self, heartbeat: Heartbeat) -> bool:
        if heartbeat.job not in self._handed_out:
            return heartbeat.is_free
        at, started_before = self._handed_out[heartbeat.job]
        gap = HAND_OUT_LOST if heartbeat.started_at == started_before else HAND_OUT_GAP
        return heartbeat.is_free and time.monotonic() - at >= gap

    def _is_due(self, heartbeat: Heartbeat) -> bool:
        job = jobs.registry[heartbeat.job]
        # A lease that has run out is that of a run that was killed.
        if job.is_resident or heartbeat.lease:
            return True
        if job.name not in self._due_at:
            try:
                self._due_at[job.name] = job.next_due() if job.next_due else None
            except db.UNAVAILABLE:
                raise
            except Exception:
                # The run will meet the same error, report it, and wait before the next.
                return True
        due_at = self._due_at[job.name]
        return due_at is not None and due_at <= clock.now()


def _monotonic(moment: datetime | None) -> float:
    return time.monotonic() + ((moment - clock.now()).total_seconds() if moment else READ_SCHEDULES)
