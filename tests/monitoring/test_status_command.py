import re

from outbox import api
from tests.monitoring.troubles import run_every_job
from tests.support.helpers import command, emit_numbers


def test_the_status_command_prints_the_problems(crm, transactional_db):
    crm.default = 500
    emit_numbers(3)
    api.flush()
    run_every_job()
    said = command("outbox", "status")
    assert ("crm is failing" in said, bool(re.search(r"(?m)^crm +failing ", said))) == (True, True)
