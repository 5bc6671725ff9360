import os
import signal
import socket
import stat

import pytest
import requests

from tests.support.processes import is_running, until

pytestmark = pytest.mark.slow


def is_healthy(up):
    return requests.get(up.url + "/outbox/health").ok


def can_log_in(up, password, **headers):
    with requests.Session() as browser:
        browser.headers.update(headers)
        login = up.url + "/admin/login/?next=/admin/"
        token = browser.get(login).cookies["csrftoken"]
        response = browser.post(login, {"username": "admin", "password": password, "csrfmiddlewaretoken": token})
        return response.url.endswith("/admin/") and "Messages" in response.text


def test_a_first_start_sets_everything_up_and_a_second_keeps_it(site, server, receiver):
    if server:
        site.env["DATABASE_URL"] = server.new_database()
    site.env["WAYBILL_ALLOWED_HOSTS"] = "waybill.example"
    first = site.up()
    assert first.url.startswith("http://127.0.0.1:")
    assert can_log_in(first, first.password, Origin="https://waybill.example")
    for path in ("/static/admin/css/base.css", "/static/outbox/admin.css"):
        assert requests.get(first.url + path).ok
    assert "DEBUG" not in requests.get(first.url + "/nowhere").text
    site.manage("outbox", "remote", "add", "crm", receiver.url, "--token", "the-token")
    until(lambda: is_healthy(first))
    children = first.descendants()
    # As Ctrl-C does: to the whole foreground group.
    os.killpg(first.process.pid, signal.SIGINT)
    assert (first.process.wait(60), any(map(is_running, children)), "Traceback" in first.output) == (0, False, False)

    data = site.path / "waybill-data"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (data, data / "secret_key")] == [0o700, 0o600]
    assert (data / "waybill.sqlite3").exists() == (server is None)
    second = site.up()
    assert (second.password, can_log_in(second, first.password)) == ("", True)
    site.manage("outbox", "emit", "crm", "/hook", "-", input='{"n": 1}')
    assert receiver.wait_for(1)[0].headers["Authorization"] == "Bearer the-token"
    children = second.descendants()
    assert (second.stop(), any(map(is_running, children))) == (0, False)


def test_a_port_in_use_is_one_line(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = site.manage("up", "--port", port, check=False)
    assert (done.returncode, done.stderr) == (1, f"CommandError: Port {port} is in use. Choose another with --port.\n")


def test_a_command_before_the_first_start_says_what_to_do(site):
    assert "There is no data folder" in site.manage("outbox", "status", check=False).stderr
    (site.path / "waybill-data").mkdir(mode=0o700)
    said = site.manage("outbox", "status", check=False).stderr
    assert f"{site.path}/waybill-data/waybill.sqlite3' is new or out of date. Run `migrate` first" in said


def test_a_cluster_that_dies_is_started_again_and_leaves_no_orphans(site, receiver):
    # The cluster must import what `up` does: Waybill from beside manage.py, and nothing from the current folder.
    del site.env["PYTHONPATH"]
    (site.path / "secrets.py").write_text("raise SystemExit")
    up = site.migrated(".").up()
    until(lambda: is_healthy(up))
    # From Python 3.14 on, `up` also has a child that multiprocessing starts, which stays in its own group.
    cluster, *rest = (pid for pid in up.descendants() if os.getpgid(pid) != up.process.pid)
    os.kill(cluster, signal.SIGKILL)
    until(lambda: not any(map(is_running, rest)))
    site.manage("outbox", "remote", "add", "crm", receiver.url)
    site.manage("outbox", "emit", "crm", "/hook", "{}")
    assert len(receiver.wait_for(1)) == 1
    assert "cluster.restarted" in up.output


def test_the_cluster_stops_by_itself_when_up_is_killed(site):
    up = site.migrated(".").up()
    until(lambda: is_healthy(up))
    children = up.descendants()
    up.stop(signal.SIGKILL)
    assert until(lambda: not any(map(is_running, children)))
