"""One short soak, and its proxy."""

import contextlib
import http.client
import random
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.soak import breaks
from tests.soak.proxy import Proxy
from tests.support.processes import ROOT, clean_environment


@pytest.mark.slow
@pytest.mark.always
def test_a_short_soak_finds_no_violation(server, request):
    command = [sys.executable, "-m", "tests.soak", "--database", request.config.option.database]
    options = {"cwd": ROOT, "env": clean_environment(), "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, "--kills", "3", "--seed", "1"], text=True, **options) as soak:
        try:
            output = soak.communicate(timeout=900)[0]
        finally:
            # Not a kill: it must end what it has started.
            soak.terminate()
    assert (soak.returncode, output.splitlines()[-1]) == (0, "Violations: 0"), output


@pytest.mark.parametrize(
    ("fault", "acted", "status"),
    [
        ("passed", True, 200),
        ("dropped before", False, None),
        ("cut before", False, None),
        ("refused before", False, 503),
        ("dropped after", True, None),
        ("cut after", True, None),
        ("refused after", True, 502),
    ],
)
def test_the_proxy_spoils_a_request_before_or_after_the_remote_acts(receiver, fault, acted, status):
    with Proxy(lambda: urlsplit(receiver.url).port, random.Random(1), rate=1, lateness=None) as proxy:
        proxy.faults, answered = iter([fault]), None
        client = http.client.HTTPConnection(*proxy.server_address, timeout=60)
        with contextlib.closing(client), contextlib.suppress(http.client.HTTPException, ConnectionError):
            client.request("POST", "/", b"the whole body")
            reply = client.getresponse()
            answered = reply.status if reply.length == 0 else None
    assert ([request.body for request in receiver.requests], answered) == ([b"the whole body"] * acted, status)


@pytest.mark.parametrize("name", breaks.BREAKS)
def test_each_break_still_has_its_safeguard_to_replace(name, monkeypatch):
    found = []
    monkeypatch.setattr(breaks, "change", lambda owner, **values: found.extend(hasattr(owner, each) for each in values))
    breaks.BREAKS[name].apply()
    assert set(found) == {True}
