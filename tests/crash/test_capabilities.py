"""Projection under a real cluster, and a real kill -9."""

import signal

import pytest

from capabilities.proofs import new_secret_key
from capabilities.testing import Registry
from tests.support.processes import until

pytestmark = pytest.mark.slow

PRELUDE = "from capabilities import api\n"


def test_a_send_that_outlives_its_killed_worker_and_a_later_disable_is_put_right_by_qcluster_alone(project, receiver):
    receiver.default = registry = Registry()
    ours = {"SIGNING_KEY": new_secret_key(), "REGISTRY": "registry", "REGISTRY_DID": registry.did}
    settings = f'INSTALLED_APPS += ["capabilities"]\nCAPABILITIES = {ours!r}\n'
    project.configure({"registry": {"URL": receiver.url}}, settings)

    def applied(generation):
        return project.count(f"capabilities_moduledecision WHERE state = 'applied' AND generation = {generation}")

    # It works a minute in the past, so that its lease has run out by the time that the cluster looks.
    registry.lag()
    doomed = project.spawn(f"""{PRELUDE}
import os, time, time_machine
from django.test.utils import setup_test_environment
from outbox.engine import turns
from outbox.testing import drain

setup_test_environment()
time_machine.travel(time.time() - 60).start()
turns.Turns.record = lambda *args: os.kill(os.getpid(), 9)
api.enable("git-trust", "0.1", actor="ada")
drain()
""")
    assert (doomed.wait(), len(registry.late)) == (-signal.SIGKILL, 1)
    project.manage("capabilities", "disable", "git-trust")

    # The enable lands just after the disable that followed it.
    receiver.script(lambda request: (registry(request), registry.land())[0])
    cluster = project.cluster()
    until(lambda: project.count("outbox_auditentry WHERE action = 'drifted'") and applied(2))
    assert registry.enabled == {}

    project.manage("capabilities", "enable", "git-trust")
    until(lambda: applied(3))
    assert list(registry.enabled) == ["git-trust"]
    assert project.query("SELECT cron FROM django_q_schedule WHERE name = 'capabilities.project'") == [
        ("* * * * * */5",)
    ]
    assert ("Traceback" in cluster.output, ours["SIGNING_KEY"] in cluster.output) == (False, False)
