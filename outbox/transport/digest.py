"""Digest authentication, for a server that asks for it. `requests` computes the answers."""

import re
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth
from requests.utils import parse_dict_header

from outbox.transport.base import UNAUTHORISED

_ALGORITHMS = {"MD5", "MD5-SESS", "SHA-256"}
# One header may list several challenges. Each starts with a word that no "=" follows.
_CHALLENGE = re.compile(r'(?<![^, ])Digest +((?:[\w-]+ *= *(?:"(?:[^"\\]|\\.)*"|[^ ,"]+)(?: *, *)?)+)', re.IGNORECASE)
_SCHEME = re.compile(r"(?<![^, ])(basic|digest)(?![^, ])")


class _Auth(HTTPDigestAuth):
    def build_digest_header(self, method: str, url: str) -> Any:
        """`requests` hashes the username as UTF-8, and would send it as Latin-1, and without escapes."""
        name = str(self.username)
        sent = re.sub(r'["\\]', r"\\\g<0>", name).encode().decode("latin-1")
        header = super().build_digest_header(method, url)
        return header and header.replace(f'username="{name}"', f'username="{sent}"', 1)


class Digest:
    """For one origin. It is safe to share between threads, each of which gets a nonce of its own."""

    def __init__(self, username: str, password: str) -> None:
        self._auth = _Auth(username, password)
        self.is_wanted = False

    def send(self, adapter: HTTPAdapter, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        """Send a request. Its Basic credentials, if any, are left out once the server has asked for Digest."""
        basic = request.headers.pop("Authorization", "")
        self._auth(request)
        if basic and not self.is_wanted:
            request.headers["Authorization"] = basic
        response = adapter.send(request, **options)
        if response.status_code != UNAUTHORISED:
            return response
        offered = response.raw.headers.getlist("WWW-Authenticate")
        challenge, schemes = _challenge(offered), set(_SCHEME.findall(", ".join(offered).lower()))
        # Even a challenge that cannot be answered says that the password must not be sent, unless Basic is offered.
        self.is_wanted = bool(challenge) or ("basic" not in schemes and (self.is_wanted or "digest" in schemes))
        if not challenge:
            return response
        # `requests` would read a body of any length, and would mix up several challenges.
        response.close()
        response.headers["WWW-Authenticate"] = f"Digest {challenge}"
        response.request, response.connection = request, adapter
        request.prepare_cookies(None)
        return self._auth.handle_401(response, **options)


def _challenge(headers: list[str]) -> str:
    """The parameters of the first Digest challenge that can be answered, or ""."""
    for text in (text.rstrip(", ") for header in headers for text in _CHALLENGE.findall(header[:4096])):
        given = {name: value or "" for name, value in parse_dict_header(text).items()}
        is_known = given.get("algorithm", "MD5").upper() in _ALGORITHMS
        if is_known and {"realm", "nonce"} <= given.keys() and "auth" in given.get("qop", "auth").split(","):
            return str(text)
    return ""
