"""The benchmarks' own judgement. The measures themselves are run by `make bench`."""

from types import SimpleNamespace

import pytest

from tests.benchmarks import bodies, report
from tests.benchmarks.__main__ import MEASURES
from tests.benchmarks.databases import SQLite
from tests.benchmarks.rig import Rig
from tests.benchmarks.senders import bare
from tests.benchmarks.senders.base import IN_FLIGHT

pytestmark = pytest.mark.only_on("sqlite")


@pytest.mark.slow
def test_a_drain_counts_only_if_each_message_arrives_whole_and_once(tmp_path):
    with Rig(SQLite(tmp_path), SimpleNamespace()) as rig:
        sender = bare.Peer(rig, 0.05).owe(100)
        assert 1 <= sender.drain().in_flight <= IN_FLIGHT

        post = bare.poster(sender.receiver.url)
        whole, other = bodies.text(0), bodies.text(1)
        faults = {"not what was owed": [whole], "more than once": [whole, whole], "500": [whole, other.upper()]}
        for fault, texts in faults.items():
            for text in texts:
                post(text)
            with pytest.raises(AssertionError, match=fault):
                sender.finish(2)


def test_a_row_judges_the_ratio_of_the_medians(capsys):
    for bound in (2.5, 2.6):
        report.row(
            "SQLite", "Drain", [900, 1000, 5000], "/s", against="Peer", theirs=[400], goal=report.Goal("≥", bound)
        )
    assert capsys.readouterr().out.splitlines() == [
        "| Drain | SQLite | 1,000/s (900 to 5,000) | Peer | 400/s | 2.50x | ≥ 2.5x | met |",
        "| Drain | SQLite | 1,000/s (900 to 5,000) | Peer | 400/s | 2.50x | ≥ 2.6x | missed |",
    ]


def test_every_measure_has_a_line_of_help():
    assert [name for name, measure in MEASURES.items() if not measure.__doc__] == []
