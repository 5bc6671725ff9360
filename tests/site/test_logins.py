"""Repeated failed logins must wait."""

import time

import pytest
import time_machine
from django.db import connection

from outbox.site.logins import Login
from outbox.site.models import LoginCount
from tests.support.helpers import race


@pytest.fixture(autouse=True)
def table(transactional_db):
    """The host project of the tests does not install the site's app, so its one table is made here."""
    with connection.schema_editor() as editor:
        editor.create_model(LoginCount)
    yield
    with connection.schema_editor() as editor:
        editor.delete_model(LoginCount)


@pytest.fixture(autouse=True)
def stopped_clock():
    with time_machine.travel(time.time(), tick=False) as clock:
        yield clock


def succeeds(name, address):
    login = Login(name, address)
    if login.begin():
        return False
    login.succeeded()
    return True


def test_the_wait_starts_after_five_failures_and_doubles_up_to_its_cap(stopped_clock):
    assert [Login("ada", "192.0.2.1").begin() for _ in range(7)] == [0] * 5 + [5, 5]
    for wait in (5, 10, 20, 40, 80, 160, 320, 640, 900, 900):
        assert Login("ada", "192.0.2.1").begin() == wait
        stopped_clock.shift(wait)
        assert Login("ada", "192.0.2.1").begin() == 0


def test_failures_are_deleted_after_a_day(stopped_clock):
    for _ in range(5):
        Login("ada", "192.0.2.1").begin()
    stopped_clock.shift(86_401)
    assert succeeds("bob", "192.0.2.2")
    assert LoginCount.objects.count() == 3
    assert [Login("ada", "192.0.2.1").begin() for _ in range(6)] == [0] * 5 + [5]


def test_concurrent_attempts_get_no_more_tries():
    assert race(*[Login("ada", "192.0.2.1").begin for _ in range(8)]).count(0) == 5


def test_one_ipv6_network_cannot_try_many_names_or_fill_the_table():
    assert [Login(f"user {n}", f"2001:db8::{n}").begin() for n in range(40)].count(0) == 20
    assert LoginCount.objects.count() == 41


def test_many_addresses_cannot_try_one_name_or_lock_its_owner_out():
    assert succeeds("ada", "198.51.100.1")
    assert [Login("ada", f"192.0.2.{n}").begin() for n in range(30)].count(0) == 20
    assert not succeeds("ada", "198.51.100.2")
    assert succeeds("ada", "198.51.100.1")


def test_successful_logins_are_not_counted():
    assert all(succeeds(f"user {n}", "192.0.2.1") for n in range(25))
