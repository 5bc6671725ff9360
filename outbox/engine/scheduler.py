"""Which jobs need a run now. The broker asks several times a second, so the answer must be very cheap."""

import time
from datetime import datetime

from outbox.core import clock, db, jobs
from outbox.core.jobs import Job
from outbox.models.heartbeat import Heartbeat

# Seconds before a job is handed out again: normally, and if its last run never started.
HAND_OUT_GAP = 0.1
HAND_OUT_LOST = 10.0


class Scheduler:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        # When each job was last handed out, and when its run before that had started.
        self._handed_out: dict[str, tuple[float, datetime | None]] = {}
        # A cache of when each job is next due, and the heartbeats as they were when it was filled.
        self._due_at: dict[str, datetime | None] = {}
        self._beats: list[datetime | None] = []

    def forget(self) -> None:
        """Something may have been committed, so ask the jobs again."""
        self._due_at.clear()

    def hand_out(self) -> list[Job]:
        heartbeats = Heartbeat.of_every_job()
        running = sum(heartbeat.is_in_flight for heartbeat in heartbeats)
        before, self._beats = self._beats, [heartbeat.beat_at for heartbeat in heartbeats]
        if running or before != self._beats:
            # Running jobs create rows without NOTIFY, so clear the cache.
            self.forget()
        # Work that can wait for a tick leaves one worker free for ticks.
        spare = max(self._workers - 1, 1) - running
        chosen = []
        for heartbeat in sorted(heartbeats, key=lambda heartbeat: self._handed_out.get(heartbeat.job, (0.0,))[0]):
            job = jobs.registry[heartbeat.job]
            if self._may_hand_out(heartbeat) and (heartbeat.requested or (spare > 0 and self._is_due(job))):
                chosen.append(heartbeat)
                spare -= 1
        # This is recorded last, because nothing is handed out if a query above fails.
        self._handed_out |= {heartbeat.job: (time.monotonic(), heartbeat.started_at) for heartbeat in chosen}
        return [jobs.registry[heartbeat.job] for heartbeat in chosen]

    def _may_hand_out(self, heartbeat: Heartbeat) -> bool:
        if heartbeat.job not in self._handed_out:
            return heartbeat.is_free
        at, started_before = self._handed_out[heartbeat.job]
        gap = HAND_OUT_LOST if heartbeat.started_at == started_before else HAND_OUT_GAP
        return heartbeat.is_free and time.monotonic() - at >= gap

    def _is_due(self, job: Job) -> bool:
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
