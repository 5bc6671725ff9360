"""Which lanes may claim, and how much, when more of them have work than can be served at once."""

from unittest.mock import Mock

import pytest

from outbox.engine import lanes
from outbox.engine.lanes import MAX_STARTING, SLICE, Lane, Places, Standing
from outbox.engine.results import Result


@pytest.fixture
def crowded(monkeypatch):
    """A thousand healthy lanes wait for a place. However slow this machine is, no lane's silence is a long one."""
    monkeypatch.setattr(lanes, "SILENCE", 1000)
    monkeypatch.setattr(lanes, "FIRST_ANSWER", 1000)
    places = Places()
    for number in range(1000):
        places.queue(("waiting", number), Standing.HEALTHY)
    return places


def answered(count, seconds, number=0):
    lane = Lane(("answered", number), Standing.UNKNOWN, running=count)
    for _ in range(count):
        lane.add_result(None, Result(), seconds)
    return lane


@pytest.mark.parametrize(
    ("count", "seconds", "places"), [(1, 0.001, 2), (1, 0.05, 7), (1, 0.2, 8), (1, 0.3, None), (SLICE, 0.001, None)]
)
def test_a_quick_lane_finishes_its_slice_on_few_connections_before_it_waits_again(crowded, count, seconds, places):
    lane = answered(count, seconds)
    assert crowded.share_out([lane], [lane]).get(lane.key) == (places and (Standing.HEALTHY, places))


def test_a_quick_lane_that_goes_on_gets_more_places(crowded):
    lane = answered(1000, 0.001)
    lane.running = 2
    alone = Places().share_out([lane], [lane])
    hanging = Places()
    hanging.queue(("hanging", 0), Standing.UNKNOWN)
    assert (alone[lane.key][1], hanging.share_out([lane], [lane])[lane.key][1]) == (256, 125)


def test_no_more_lanes_begin_while_many_are_starting(crowded):
    given = crowded.share_out([], [])
    starting = [Lane(key, Standing.HEALTHY, running=1) for key in given]
    assert (len(given), crowded.share_out(starting, [])) == (MAX_STARTING, {})
    for lane in starting:
        lane.heard_at -= 1001
    assert len(crowded.share_out(starting, [])) == MAX_STARTING


def test_lanes_that_take_long_over_their_first_slices_keep_no_other_from_beginning(crowded):
    slow = [answered(1, 0.2, number) for number in range(MAX_STARTING)]
    assert crowded.share_out(slow, []) == {}
    for lane in slow:
        lane.began_at -= 1001
    assert len(crowded.share_out(slow, [])) == MAX_STARTING


def test_failures_pause_the_unhealthy_lanes_only_while_healthy_ones_are_busy(monkeypatch):
    monkeypatch.setattr(lanes, "time", Mock(monotonic=lambda: 5.0))
    places, healthy = Places(), answered(SLICE, 0.001)
    places.queue(("dead", 0), Standing.FAILING)
    places.note_failures(1)
    assert (places.share_out([healthy], []), list(places.share_out([], []))) == ({}, [("dead", 0)])
