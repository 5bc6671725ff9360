import signal

import pytest

from tests.support.processes import is_running, until
from tests.support.site import Site

pytestmark = pytest.mark.slow


def test_the_second_installation_never_outlives_a_demo_that_is_killed(tmp_path):
    with Site(tmp_path) as site:
        up = site.up("--demo")
        until(lambda: "demo.branch_up" in up.output)
        assert (tmp_path / "waybill-data/demo/branch/waybill.sqlite3").exists()
        children = up.descendants()
        up.stop(signal.SIGKILL)
        assert until(lambda: not any(map(is_running, children)))
