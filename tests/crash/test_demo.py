import signal

import pytest

from tests.support.processes import command_of, is_running, until
from tests.support.site import Site

pytestmark = pytest.mark.slow


def test_the_second_installation_never_outlives_a_demo_that_is_killed(tmp_path):
    with Site(tmp_path) as site:
        up = site.migrated("demo", "demo/branch").up("--demo")
        until(lambda: "demo.branch_up" in up.output)
        children = up.descendants()
        assert any("outbox.site.branch" in command_of(pid) for pid in children)
        up.stop(signal.SIGKILL)
        assert until(lambda: not any(map(is_running, children)))
