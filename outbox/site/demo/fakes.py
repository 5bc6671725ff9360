"""A real HTTP server on loopback that can be made slow, flaky or down."""

import random
import threading
from collections.abc import Callable
from dataclasses import replace

from django.db import models
from django.utils.translation import gettext_lazy as _

from outbox.transport.fakes import Receiver, Request, Response


class Mood(models.TextChoices):
    HEALTHY = "healthy", _("Answers at once.")
    SLOW = "slow", _("Takes three seconds over each answer.")
    FLAKY = "flaky", _("Fails half of all requests with a 500. Messages back off, and a few are parked.")
    DOWN = ("down", _("Refuses connections. The breaker opens, and the backlog waits without spending attempts."))


class FakeRemote:
    def __init__(self) -> None:
        self.mood = Mood.HEALTHY
        # By path. Each part of the demo adds its own.
        self.routes: dict[str, Callable[[Request], Response]] = {}
        self.receiver = Receiver(self._answer, keep=0)
        self._lock = threading.Lock()

    def become(self, mood: Mood) -> None:
        with self._lock:
            if mood == Mood.DOWN:
                self.receiver.stop()
            else:
                self.receiver.start()
            self.mood = mood

    def _answer(self, request: Request) -> Response:
        if self.mood == Mood.FLAKY and random.random() < 0.5:
            return Response(500, body={"error": "The fake remote is being flaky."})
        route = self.routes.get(request.path)
        response = route(request) if route else Response(body={"ok": True})
        return replace(response, delay=3) if self.mood == Mood.SLOW else response


remote = FakeRemote()
