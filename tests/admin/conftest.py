import pytest
from django.contrib.auth.models import Group

from outbox.monitoring.groups import sync_groups
from tests.admin.samples import SAMPLES
from tests.capabilities.conftest import _own_catalogue, identity, listener, polls  # noqa: F401
from tests.documents.conftest import paris  # noqa: F401
from tests.escrow.conftest import casino  # noqa: F401


@pytest.fixture
def samples(request, transactional_db):
    for make in SAMPLES:
        make(request.getfixturevalue)


@pytest.fixture
def member_of(staff):
    """`member_of("operator")` logs the client in as a new member of that ready-made group."""
    sync_groups()

    def log_in(role):
        member = staff(superuser=role == "administrator")
        if role not in {"administrator", "nobody"}:
            member.groups.add(Group.objects.get(name=f"Waybill {role}"))
        return member

    return log_in
