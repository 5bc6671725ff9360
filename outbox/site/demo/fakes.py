"""A real HTTP server on loopback that can be made slow, flaky or down."""

import random
import threading
from collections.abc import Callable
from dataclasses import replace

from django.db import models
from django.utils.translation import gettext_lazy as _

from outbox.transport.fakes import Receiver, Request, Response


class Behaviour(models.TextChoices):
    HEALTHY = "healthy", _("Answers at once.")
    SLOW = "slow", _("Takes three seconds over each answer.")
    FLAKY = "flaky", _("Fails half of all requests with a 500. Messages back off, and a few are parked.")
    DOWN = ("down", _("Refuses connections. The breaker opens, and the backlog waits without spending attempts."))


class FakeRemote:
    def __init__(self) -> None:
        self.behaviour = Behaviour.HEALTHY
        # By path. Each part of the demo adds its own.
        self.routes: dict[str, Callable[[Request], Response]] = {}
        self.receiver = Receiver(self._answer, keep=0)
        self._lock = threading.Lock()

    def become(self, behaviour: Behaviour) -> None:
        with self._lock:
            if behaviour == Behaviour.DOWN:
                self.receiver.stop()
            else:
                self.receiver.start()
            self.behaviour = behaviour

    def _answer(self, request: Request) -> Response:
        if self.behaviour == Behaviour.FLAKY and random.random() < 0.5:
            return Response(500, body={"error": "The fake remote is being flaky."})
        route = self.routes.get(request.path)
        response = route(request) if route else Response(body={"ok": True})
        return replace(response, delay=3) if self.behaviour == Behaviour.SLOW else response


remote = FakeRemote()
