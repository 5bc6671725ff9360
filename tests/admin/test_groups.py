import pytest
from django.apps import apps
from django.contrib.auth.models import Group, Permission
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command

from outbox.models import ReadyGroup
from outbox.monitoring import groups


def granted(name):
    return {f"{p.content_type.app_label}.{p.codename}" for p in Group.objects.get(name=name).permissions.all()}


@pytest.fixture
def new_install(transactional_db):
    for model in (Group, ReadyGroup, Permission):
        model.objects.all().delete()


def test_the_first_migrate_creates_each_group_with_all_its_permissions(new_install):
    call_command("migrate", verbosity=0)
    assert {role: granted(f"Waybill {role}") for role in groups.GROUPS} == groups.declared()
    assert "escrow.view_crossing" in granted("Waybill viewer")
    assert not [name for name in granted("Waybill viewer") if ".view_" not in name or "payload" in name]


def test_a_hosts_changes_stay_and_a_new_permission_still_arrives(new_install, monkeypatch):
    groups.sync_groups()
    operator = Group.objects.get(name="Waybill operator")
    operator.permissions.remove(Permission.objects.get(codename="discard_message"))
    operator.permissions.add(Permission.objects.get(codename="change_remote"))
    Group.objects.filter(name="Waybill governor").delete()
    Group.objects.filter(name="Waybill viewer").update(name="Readers")
    before = granted("Waybill operator")
    monkeypatch.setattr(
        apps.get_app_config("escrow"), "outbox_groups", {"operator": ["retry_order", "correct_account"]}
    )
    groups.sync_groups()
    assert granted("Waybill operator") == before | {"escrow.correct_account"}
    assert sorted(Group.objects.values_list("name", flat=True)) == ["Readers", "Waybill operator", "Waybill treasurer"]


def test_a_hosts_group_of_the_same_name_is_left_alone(new_install):
    Group.objects.create(name="Waybill treasurer")
    groups.sync_groups(), groups.sync_groups()
    assert (granted("Waybill treasurer"), granted("Waybill treasurer 2")) == (
        set(),
        groups.declared()["treasurer"],
    )
    assert Group.objects.count() == 5


def test_an_unknown_group_is_named(monkeypatch):
    monkeypatch.setattr(apps.get_app_config("escrow"), "outbox_groups", {"banker": []})
    with pytest.raises(ImproperlyConfigured, match="escrow names the group 'banker'"):
        groups.declared()
