"""The remote's side of both protocols, for tests and the demo."""

import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from escrow import orders
from escrow.options import options
from outbox.transport.fakes import Request, Response

ORDERS_PENDING_PATH = "/api/mischief/pending"
ORDERS_CLAIM_PATH = "/api/mischief/claim"


class Casino:
    """A fake remote that offers each crossing and order until it has a verdict. Give it to a Receiver."""

    def __init__(self) -> None:
        # By guid. Change a row, or its "state", to change what is offered.
        self.crossings: dict[str, dict[str, Any]] = {}
        self.orders: dict[str, dict[str, Any]] = {}
        # Every verdict received for each guid, repeats included.
        self.verdicts: dict[str, list[dict[str, Any]]] = {}
        self._lock = threading.Lock()

    def offer(self, kind: str, matrix_user: str, amount: object, *, guid: str | None = None) -> str:
        """Offer a crossing, or with a known guid offer it again. Returns the guid."""
        row = {"matrix_user": matrix_user, "kind": kind, "amount": amount, "state": "pending"}
        return self._add(self.crossings, guid, row)

    def order(self, *, guid: str | None = None, **members: Any) -> str:
        """Offer an order, or with a known guid offer it again. Returns the guid."""
        return self._add(self.orders, guid, {"created_at": int(time.time()), **members, "status": "pending"})

    def _add(self, rows: dict[str, dict[str, Any]], guid: str | None, row: dict[str, Any]) -> str:
        guid = guid or str(uuid.uuid4())
        with self._lock:
            rows[guid] = {"guid": guid} | rows.get(guid, {}) | row
        return guid

    def forget_what_is_answered(self) -> None:
        with self._lock:
            for guid in self.verdicts:
                self.crossings.pop(guid, None)
                self.orders.pop(guid, None)
            self.verdicts.clear()

    def routes(self) -> dict[str, Callable[[Request], Response]]:
        paths = options()
        claims = {ORDERS_PENDING_PATH: ORDERS_CLAIM_PATH}
        claims |= {each.path: each.claim_path for each in orders.handlers.values()}
        return {
            paths.pending_path: lambda request: _waiting(self.crossings, "state"),
            paths.claim_path: self._claim,
            paths.settled_path: lambda request: self._record_verdict(request, self.crossings, "state"),
            **dict.fromkeys(claims, lambda request: _waiting(self.orders, "status")),
            **dict.fromkeys(claims.values(), lambda request: self._record_verdict(request, self.orders, "status")),
        }

    def __call__(self, request: Request) -> Response:
        """Any other path gets a 200, so that the same server can take messages."""
        route = self.routes().get(request.path)
        with self._lock:
            return route(request) if route else Response()

    def _claim(self, request: Request) -> Response:
        row = self.crossings.get(request.json()["guid"])
        if row is None:
            return Response(404)
        if row["state"] == "pending":
            row["state"] = "claimed"
        return Response(body=dict(row))

    def _record_verdict(self, request: Request, rows: dict[str, dict[str, Any]], member: str) -> Response:
        verdict = request.json()
        self.verdicts.setdefault(verdict["guid"], []).append(verdict)
        if row := rows.get(verdict["guid"]):
            row[member] = verdict.get("status") or ("settled" if verdict["ok"] else "refused")
        return Response()


def _waiting(rows: dict[str, dict[str, Any]], member: str) -> Response:
    return Response(body=[dict(row) for row in rows.values() if row[member] in {"pending", "claimed"}] or None)
