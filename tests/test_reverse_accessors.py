"""A host's relation to one of our models adds an attribute to that model."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.only_on("sqlite")]

MODEL = """
class {name}(models.Model):
    id = models.AutoField(primary_key=True)
    ours = models.OneToOneField("{target}", models.CASCADE)
"""
ADMIN = """
INSTALLED_APPS += [f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes")]
SILENCED_SYSTEM_CHECKS = [f"admin.E4{number:02}" for number in range(12)]
"""


def with_models(project, remotes, targets, settings=""):
    project.configure(remotes)
    (project.path / "shop").mkdir()
    models = "".join(MODEL.format(name=name, target=target) for name, target in targets.items())
    (project.path / "shop" / "models.py").write_text(f"from django.db import models\n{models}")
    with (project.path / "settings.py").open("a") as file:
        # First, so that its relations are waiting when our models are made.
        file.write(f"INSTALLED_APPS = ['shop', *INSTALLED_APPS, 'escrow']\n{settings}")


def test_the_likeliest_names_leave_delivery_alone(project, receiver):
    targets = {"Endpoint": "outbox.Remote", "Head": "outbox.Message", "Note": "outbox.Alert"}
    with_models(project, {"crm": {"URL": receiver.url}}, targets)
    project.manage("check")
    assert project.run("emit('crm', '/', {}); print(json.dumps(flush()))") == {"delivered": 1}


def test_any_other_clash_is_reported_with_its_fix(project):
    targets = {
        "Balance": "escrow.Account",
        "Config": "outbox.Remote",
        "Save": "outbox.Message",
        "Address": "outbox.Remote",
    }
    with_models(project, {}, targets, ADMIN)
    said = project.manage("check", check=False).stderr
    assert "shop.Balance.ours: (outbox.E007) Its reverse accessor replaces escrow.Account.balance" in said
    assert ("shop.Config.ours: (outbox.E007)" in said, "shop.Save.ours: (outbox.E007)" in said) == (True, True)
    assert "shop.Address.ours: (outbox.W005)" in said
