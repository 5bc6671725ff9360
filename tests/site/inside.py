"""Checks that run inside the standalone site. test_hardening.py starts them."""

import time

import time_machine
from django.contrib.auth.models import Group, User
from django.test import Client, RequestFactory

from outbox.models import AuditEntry
from outbox.site.logins import Login
from outbox.site.models import LoginCount
from outbox.site.proxy import behind_proxy
from tests.support.helpers import race


def same(found, wanted):
    assert found == wanted, found


def succeeds(name, address):
    login = Login(name, address)
    if login.begin():
        return False
    login.succeeded()
    return True


def waits_double_and_are_forgotten(clock):
    same([Login("ada", "192.0.2.1").begin() for _ in range(7)], [0] * 5 + [5, 5])
    for wait in (5, 10, 20, 40, 80, 160, 320, 640, 900, 900):
        same(Login("ada", "192.0.2.1").begin(), wait)
        clock.shift(wait)
        same(Login("ada", "192.0.2.1").begin(), 0)
    clock.shift(86_401)
    same((succeeds("bob", "192.0.2.2"), LoginCount.objects.count()), (True, 3))


def many_at_once_gain_nothing(clock):
    same(race(*[Login("ada", "192.0.2.1").begin for _ in range(8)]).count(0), 5)


def one_address_cannot_try_many_names(clock):
    same([Login(f"user {n}", f"2001:db8::{n}").begin() for n in range(40)].count(0), 20)
    same(LoginCount.objects.count(), 41)


def many_addresses_cannot_try_one_name_or_lock_its_owner_out(clock):
    assert succeeds("ada", "198.51.100.1")
    same([Login("ada", f"192.0.2.{n}").begin() for n in range(30)].count(0), 20)
    same([succeeds("ada", "198.51.100.2"), succeeds("ada", "198.51.100.1")], [False, True])


def successes_cost_nothing(clock):
    assert all(succeeds(f"user {n}", "192.0.2.1") for n in range(25))


def only_a_proxy_is_believed(clock):
    seen = behind_proxy(lambda request: (request.META["REMOTE_ADDR"], request.is_secure()))
    for peer, hops, wanted in (
        ("127.0.0.1", "10.0.0.1, 192.0.2.7:4711, ::1", ("192.0.2.7", True)),
        ("::ffff:127.0.0.1", "[2001:db8::1]:4711", ("2001:db8::1", True)),
        ("192.0.2.9", "127.0.0.1", ("192.0.2.9", False)),
    ):
        headers = {"X-Forwarded-For": hops, "X-Forwarded-Proto": "https"}
        same(seen(RequestFactory().get("/", headers=headers, REMOTE_ADDR=peer)), wanted)


def changes_to_users_are_audited_and_outlast_them(clock):
    client, ada = Client(SERVER_NAME="localhost"), User.objects.create(username="ada")
    client.force_login(User.objects.create_superuser("root", password="old"))
    url, group = f"/admin/auth/user/{ada.pk}/", Group.objects.get(name="Waybill treasurer")
    joined = {"date_joined_0": "2030-01-01", "date_joined_1": "12:00"}
    client.post(f"{url}change/", {"username": "ada", "groups": group.pk, **joined})
    client.post(f"{url}delete/", {"post": "yes"})
    new = dict.fromkeys(("new_password1", "new_password2"), "a much longer one")
    same(client.post("/admin/password_change/", {"old_password": "old", **new}).url, "/admin/password_change/done/")
    changed, deleted, own = AuditEntry.objects.order_by("pk")
    same((own.actor, own.subject_label, own.detail), ("root", "root", {"fields": ["password"]}))
    same((changed.actor, changed.detail["groups"], deleted.action), ("root", [group.name], "deleted"))


def run():
    for check in (
        waits_double_and_are_forgotten,
        many_at_once_gain_nothing,
        one_address_cannot_try_many_names,
        many_addresses_cannot_try_one_name_or_lock_its_owner_out,
        successes_cost_nothing,
        only_a_proxy_is_believed,
        changes_to_users_are_audited_and_outlast_them,
    ):
        LoginCount.objects.all().delete()
        with time_machine.travel(time.time(), tick=False) as clock:
            check(clock)
