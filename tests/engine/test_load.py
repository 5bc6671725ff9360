"""When a dispatcher asks for a second worker."""

from types import SimpleNamespace

import pytest

from outbox.engine import load


@pytest.mark.parametrize(
    ("waited", "used_meanwhile", "is_high"),
    [(0.9, 0.3, False), (0.1, 0, True), (0.9, 0.8, True)],
    ids=["waiting for a slow remote", "always in a turn", "waiting for its own requests' thread"],
)
def test_the_load_is_high_if_the_whole_process_is_seldom_idle(monkeypatch, waited, used_meanwhile, is_high):
    times = SimpleNamespace(wall=0.0, used=0.0)
    monkeypatch.setattr(load, "time", SimpleNamespace(monotonic=lambda: times.wall, process_time=lambda: times.used))
    meter = load.Load()
    with meter.waiting():
        times.wall, times.used = waited, used_meanwhile
    times.wall = 1.0
    assert (meter.was_high(), meter.was_high()) == (is_high, False)
