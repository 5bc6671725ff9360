import pytest
from django.contrib.auth.models import Permission

from tests.host.models import Member


@pytest.fixture
def staff(client, transactional_db):
    """`staff("view_message", ...)` logs the client in as a new member of staff with just those permissions."""

    def log_in(*codenames, superuser=False):
        member = Member.objects.create(email=f"{Member.objects.count()}@example.com", is_superuser=superuser)
        permissions = [Permission.objects.get(codename=name) for name in codenames]
        member.user_permissions.set(permissions)
        client.force_login(member)
        return member

    return log_in


@pytest.fixture
def root(staff):
    return staff(superuser=True)
