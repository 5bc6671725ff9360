"""`dumpdata`, `migrate` and `loaddata` move every row of every app. These are here for the samples of each app."""

import pytest
from django.apps import apps
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db import IntegrityError, connection

from outbox import api
from outbox.models import Message, ReadyGroup, Remote
from outbox.monitoring.groups import sync_groups
from tests.admin.samples import our_models
from tests.support.helpers import command, emit
from tests.support.project import Project

DUMP = ["dumpdata", "--natural-foreign", "-e", "contenttypes", "-e", "auth.permission", "-o"]


def everything():
    def plain(row):
        return [bytes(value) if isinstance(value, memoryview) else value for value in row]

    rows = {model: [*map(plain, model._base_manager.order_by("pk").values_list())] for model in our_models()}
    schedules = apps.get_model("django_q.Schedule").objects.values_list("pk", "name")
    grants = Group.objects.values_list("pk", "name", "permissions__codename", "user__email")
    return rows | {"schedules": sorted(schedules), "groups": sorted(grants, key=str)}


def move(file, *options):
    command(*DUMP, file, "--format", file.suffix[1:], *options)
    # This empties every table and then does what follows `migrate`, so the rows that it makes have other keys.
    call_command("flush", interactive=False, reset_sequences=False)
    command("loaddata", file)


@pytest.mark.thorough
def test_every_row_of_every_model_comes_back_as_it_was(samples, member_of, tmp_path):
    member_of("operator")
    emit(headers={"X": "1"}), api.emit("crm", "/a", b"\0\xff"), api.emit("crm", "/a", None, method="DELETE")
    before = everything()
    move(tmp_path / ("dump.json" if connection.vendor == "sqlite" else "dump.jsonl"))
    after = everything()
    assert [model for model in before if before[model] != after[model]] == []


def test_groups_that_are_matched_by_name_still_get_new_permissions(transactional_db, tmp_path):
    sync_groups()
    move(tmp_path / "dump.json", "--natural-primary")
    assert set(ReadyGroup.objects.values_list("group_id", "group_name")) == set(Group.objects.values_list("pk", "name"))


def test_a_new_row_does_not_inherit_the_history_of_a_deleted_one(crm, tmp_path):
    emit()
    last = emit()
    api.flush()
    Message.objects.filter(pk=last.pk).delete()
    move(tmp_path / "dump.json")
    assert emit().pk > last.pk


def test_a_remote_that_is_in_use_does_not_give_way(crm, tmp_path):
    pk = emit().remote_id
    (tmp_path / "dump.json").write_text(f'[{{"model": "outbox.remote", "pk": {pk + 1}, "fields": {{"name": "crm"}}}}]')
    with pytest.raises(IntegrityError, match="Could not load"):
        command("loaddata", tmp_path / "dump.json")
    assert Remote.objects.get().pk == pk


@pytest.mark.slow
@pytest.mark.only_on("postgres")
def test_sqlite_moves_to_postgresql_after_the_remotes_have_changed(project, receiver, tmp_path_factory):
    remotes, dump = {"crm": {"URL": receiver.url}}, project.path / "dump.jsonl"
    with Project(tmp_path_factory.mktemp("old")) as old:
        old.configure(remotes)
        made = old.run("print(json.dumps(emit('crm', '/a', b'\\0\\xff').created_at.timestamp()))")
        old.manage("dumpdata", "--format", "jsonl", "-o", dump)
    project.migrate({"billing": {"URL": f"{receiver.url}/billing"}} | remotes)
    project.manage("loaddata", dump)
    code = "emit('billing', '/b', 1); flush(); print(Message.objects.earliest('pk').created_at.timestamp())"
    assert project.run(code) == made
    assert sorted((each.path, each.body) for each in receiver.requests) == [("/a", b"\0\xff"), ("/billing/b", b"1")]
