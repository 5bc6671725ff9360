"""A fake registry, for tests and the demo."""

import re
import threading
import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

from capabilities import catalogue, proofs, wire
from capabilities.transport import PATH
from outbox.transport.fakes import Request, Response

DID = "did:web:registry.example"

Document = dict[str, Any]
Spelling = Literal["camel", "snake", "message"]

_REMEMBERED = 1000
_STATUSES = {"malformedRequest": 400, "permissionDenied": 403, "internalError": 500, "unavailable": 503}
_TASKS = {wire.type_of(task): task for task in ("enable", "disable", "list")}
# The members that each payload must have, and those that it may.
_MEMBERS = {
    "enable": ({"capability", "version"}, {"config"}),
    "disable": ({"capability"}, {"reason"}),
    "list": (set(), {"status"}),
}


class _Rejected(Exception):
    """Its arguments are an error code and a message."""


class Registry:
    """Serves our catalogue, remembers what is enabled, and checks every proof. Pass it to a `Receiver`."""

    def __init__(self, did: str = DID, *, keys: Mapping[str, str] | None = None, token: str = "") -> None:
        """`keys` maps verification methods to public keys. A did:key needs no entry."""
        self.did, self.keys, self.token = did, dict(keys or {}), token
        # By slug: {"version", "config"}.
        self.enabled: dict[str, Document] = {}
        # The task and the payload of the latest requests that had valid proofs.
        self.heard: deque[tuple[str, Document]] = deque(maxlen=_REMEMBERED)
        # Requests that `lag()` has delayed and `land()` has not yet carried out, oldest first.
        self.late: list[Document] = []
        self.refusal: tuple[str, str] | None = None
        # How the error codes of the capability tasks are spelled.
        self.spelling: Spelling = "camel"
        # The purpose that a proof must have, or None for any.
        self.purpose: str | None = None
        # The fake mediator that it is behind, if any. That takes the reply to a request that `land()` carries out.
        self.mediator: Any = None
        # What was answered to the latest requests, by their ids. A repeated request gets the same answer.
        self._answered: dict[str, Response] = {}
        self._faults: deque[str] = deque()
        self._lock = threading.RLock()

    def refuse(self, code: str = "permissionDenied", message: str = "The practice registry is refusing.") -> None:
        """Answer every enable and disable with this error, until `relent()`."""
        self.refusal = (code, message)

    def relent(self) -> None:
        """Stop refusing, and cancel any `lag()` or `lose_answer()` that has not taken effect."""
        with self._lock:
            self.refusal = None
            self._faults.clear()

    def lag(self) -> None:
        """Hang up on the next enable or disable, and carry it out only at `land()`."""
        self._faults.append("lag")

    def lose_answer(self) -> None:
        """Carry out the next enable or disable, and hang up."""
        self._faults.append("lose")

    def land(self, index: int = 0) -> None:
        """Carry out one of the `late` requests."""
        with self._lock:
            response = self._answer(self.late.pop(index))
        if self.mediator:
            self.mediator.deliver(response.body)

    def forget(self) -> None:
        """Forget every enabled module, like a registry that is restored from an old backup."""
        with self._lock:
            self.enabled.clear()

    def __call__(self, request: Request) -> Response:
        if request.method != "POST" or not request.path.endswith(PATH):
            return Response(404)
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return Response(401)
        try:
            document = request.json()
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            return self._error({}, "malformedRequest", "The body is not a JSON object.")
        return self.respond(document)

    def respond(self, document: Document) -> Response:
        with self._lock:
            try:
                task = self._admit(document)
            except _Rejected as rejection:
                return self._error(document, *rejection.args)
            if repeated := self._answered.get(str(document.get("id"))):
                return repeated
            self.heard.append((task, document["payload"]))
            fault = self._faults.popleft() if self._faults and task != "list" else None
            if fault == "lag":
                self.late.append(document)
                return Response(None)
            response = self._answer(document)
        return Response(None) if fault else response

    def _admit(self, document: Document) -> str:
        task, payload, proof = _TASKS.get(str(document.get("type"))), document.get("payload"), document.get("proof")
        if task is None:
            raise _Rejected("unsupportedType", "Only the capability tasks are served.")
        required, optional = _MEMBERS[task]
        if not (isinstance(payload, dict) and required <= payload.keys() <= required | optional):
            raise _Rejected("malformedRequest", "The payload has the wrong members.")
        if document.get("recipient") != self.did:
            raise _Rejected("wrongRecipient", f"This is {self.did}.")
        if not isinstance(proof, dict):
            raise _Rejected("proofRequired", "There is no proof.")
        method = str(proof.get("verificationMethod"))
        controller = method.partition("#")[0]
        key = self.keys.get(method, controller.removeprefix("did:key:"))
        if controller != document.get("issuer") or not proofs.verifies(document, key):
            raise _Rejected("proofInvalid", "The proof is not the issuer's.")
        if self.purpose not in (None, proof.get("proofPurpose")):
            raise _Rejected("proofInvalid", f"The proof's purpose must be {self.purpose}.")
        return task

    def _answer(self, document: Document) -> Response:
        name = str(document.get("id") or uuid.uuid4())
        if name not in self._answered:
            self._answered[name] = self._perform(document)
        if len(self._answered) > _REMEMBERED:
            del self._answered[next(iter(self._answered))]
        return self._answered[name]

    def _perform(self, document: Document) -> Response:
        task = _TASKS[document["type"]]
        try:
            if "expiresAt" in document and str(document["expiresAt"]) <= wire.timestamp():
                raise _Rejected("expired", "The request has expired.")
            if self.refusal and task != "list":
                raise _Rejected(*self.refusal)
            payload = {"enable": self._enable, "disable": self._disable, "list": self._list}[task](document["payload"])
        except _Rejected as rejection:
            return self._error(document, *rejection.args)
        return self._reply(document, 200, f"{document['type']}#response", payload)

    def _enable(self, payload: Document) -> Document:
        slug, version = str(payload["capability"]), str(payload["version"])
        if (slug, version) not in catalogue.modules:
            raise _Rejected("unknownCapability", f"{slug}@{version} is not served.")
        if slug in self.enabled:
            raise _Rejected("alreadyEnabled", f"{slug} is on already.")
        self.enabled[slug] = {"version": version, "config": payload.get("config", {})}
        return {"capability": slug, "enabled": True, "version": version, "enabledAt": wire.timestamp()}

    def _disable(self, payload: Document) -> Document:
        slug = str(payload["capability"])
        if self.enabled.pop(slug, None) is None:
            raise _Rejected("notEnabled", f"{slug} is off already.")
        return {"capability": slug, "enabled": False}

    def _list(self, payload: Document) -> Document:
        status = payload.get("status", "enabled")
        on = [
            {"manifest": {"capability": slug, "version": terms["version"], "specs": [f"{slug}/*"]}, "enabled": True}
            for slug, terms in self.enabled.items()
        ]
        off = [
            {"manifest": module.manifest, "enabled": False}
            for module in catalogue.served()
            if module.slug not in self.enabled
        ]
        return {"capabilities": [*(on if status != "available" else ()), *(off if status != "enabled" else ())]}

    def _error(self, document: Document, code: str, message: str) -> Response:
        payload = {"code": code, "retryable": _STATUSES.get(code, 0) >= 500, "message": message}
        if code in wire.OWN_CODES:
            namespace, snake = wire.FAMILY + _TASKS[document["type"]], re.sub("(?=[A-Z])", "_", code).lower()
            payload |= {
                "camel": {"code": f"{namespace}:{code}"},
                "snake": {"code": f"{namespace}:{snake}"},
                "message": {"code": "taskFailed", "message": f"{snake}: {message}"},
            }[self.spelling]
        return self._reply(document, _STATUSES.get(code, 422), f"{wire.ERROR_TYPE}0.2", payload)

    def _reply(self, request: Document, status: int, kind: str, payload: Document) -> Response:
        document = {
            "id": uuid.uuid4().urn,
            "type": kind,
            "threadId": request.get("id"),
            "issuer": self.did,
            "recipient": request.get("issuer"),
            "issuedAt": wire.timestamp(),
            "payload": payload,
        }
        body = {name: value for name, value in document.items() if value is not None}
        return Response(status, body=body, headers={"Content-Type": "application/json"})
