"""What is promised to users. surface.txt pins it, and the manual names it.

After a change that is meant, write surface.txt again with `python -m tests.test_surface`.
"""

import ast
import functools
import inspect
import os
import re
from importlib import import_module
from pathlib import Path

import django
import pytest
from django.apps import apps
from django.dispatch import Signal

ROOT = Path(__file__).parent.parent
PINNED = ROOT / "tests" / "surface.txt"
APPS = ("outbox", "outbox.files", "outbox.documents", "outbox.webhooks", "escrow", "capabilities")
MODULES = (
    *(f"{app}.{room}" for app in APPS for room in ("api", "models", "signals", "testing", "admin")),
    *("outbox.conf", "outbox.contrib.pete", "outbox.files.storage", "outbox.files.views", "capabilities.transport"),
    *("outbox.documents.protocol", "outbox.documents.receiving", "outbox.documents.transport"),
)
URLS = ("outbox.urls", "outbox.files.urls", "outbox.documents.urls", "outbox.webhooks.urls")
OWED = "objects.owed objects.needing_attention"
ENTRY = "at subject_type subject_id objects.about"
# The rest of a model is ours to change.
ATTRIBUTES = {
    "Remote": "name mode last_success_at last_error is_down messages",
    "Message": "remote path body key namespace stream priority webhook_id state attempts due_at last_error "
    f"created_at finished_at {OWED}",
    "Attempt": f"remote outcome url status duration_ms error reply correlation_id {ENTRY}",
    "AuditEntry": f"actor actor_id action subject_label reason detail {ENTRY}",
    "Alert": "uid key title detail started_at cleared_at",
    "Node": "remote path name is_folder size modified_at is_owed is_on_remote public_id",
    "PendingOp": f"remote node kind state size attempts last_error is_held created_at finished_at objects.held {OWED}",
    "Conflict": "remote cause path ours theirs created_at settled_at kept objects.needing_attention",
    "Document": f"uid title peer state reason setback ack_timeout envelopes deliveries {OWED}",
    "Envelope": "document is_ours sender position previous hash update state reason attempts sends due_at "
    f"objects.pending objects.undecided {OWED}",
    "Session": "uid peer sealed_at",
    "Delivery": "document envelope kind session opened_session at",
    "Endpoint": "public_id tenant url secret events description state remote deliveries created_at failing_since "
    "disabled_at disabled_reason objects.failing objects.disabled",
    "Event": "public_id tenant type data key stream is_test deliveries created_at",
    "Account": "name system balance cents",
    "Transfer": "external_id amount cents balance_after payer payee reason created_at",
    "Hold": "external_id account amount cents state is_expired expires_at transfer objects.pending",
    "Crossing": f"remote guid state kind account_name amount cents reason transfer {OWED}",
    "Order": f"remote guid state accepted status transfers {OWED}",
    "ModuleDecision": "slug version enabled config generation enabled_at enabled_by disabled_at disabled_by reason "
    f"state why attempts last_error due_at applied_at {OWED}",
}


@functools.cache
def sources():
    """Each module of the product, parsed, by its name."""
    paths = [path for app in APPS if "." not in app for path in (ROOT / app).rglob("*.py")]
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
        for path in paths
    }


@functools.cache
def manual():
    """All that the reference writes as code."""
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "pete.md"))
    return " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", pages))


def calls(*functions):
    nodes = (node for tree in sources().values() for node in ast.walk(tree))
    return [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in functions]


class Elided:
    def __repr__(self):
        return "..."


def signature(function):
    """Without annotations, which versions of Python print differently."""

    def plain(each):
        is_literal = each.default is each.empty or isinstance(each.default, str | int | float | tuple | None)
        return each.replace(annotation=each.empty, default=each.default if is_literal else Elided())

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in parameters if each.name != "self"]))


def describe_model(model):
    fields = {field.name: field for field in model._meta.concrete_fields}
    yield f"{model.__name__}: model in {model._meta.db_table}"
    for name in ATTRIBUTES[model.__name__].split():
        if field := fields.get(name):
            words = [field.related_model.__name__ if field.is_relation else type(field).__name__]
            words += ["or None"] * field.null + [repr(str(value)) for value, _ in field.choices or ()]
            yield f"  .{name}: {' '.join(words)}"
        elif name.startswith("objects."):
            yield f"  .{name}{signature(getattr(model.objects.all(), name.removeprefix('objects.')))}"
        else:
            assert hasattr(model, name), (model, name)
            yield f"  .{name}"


def describe_class(name, kind):
    """A method that the manual does not name is ours to change."""
    if issubclass(kind, Exception):
        code = f", code {kind.code}" if hasattr(kind, "code") else ""
        yield f"{name}: {', '.join(base.__name__ for base in kind.__bases__)}{code}"
        return
    yield f"class {name}{signature(kind.__init__) if '__init__' in vars(kind) and not is_protocol(kind) else ''}"
    for member, value in sorted(vars(kind).items()):
        is_ours = inspect.isfunction(value) and value.__module__ == kind.__module__
        if re.search(rf"\b{member}\b", manual()) and (is_ours or isinstance(value, property)):
            yield f"  .{member}{signature(value) if callable(value) else ''}"


def is_protocol(kind):
    return "Protocol" in [base.__name__ for base in kind.__bases__]


def describe_module(module, announcements):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if isinstance(value, Signal):
            sent = [call for call in announcements if re.search(rf"\.{name}\b", ast.unparse(call.args[0]))]
            [(sender, argument)] = {(call.args[1].id, *(each.arg for each in call.keywords)) for call in sent}
            yield f"{name}: signal from {sender}, with {argument}"
        elif inspect.isclass(value):
            yield from describe_model(value) if hasattr(value, "_meta") else describe_class(name, value)
        else:
            yield f"{name}{signature(value) if callable(value) else ''}"


def codenames(model):
    return [*(f"{verb}_{model.model_name}" for verb in model.default_permissions), *dict(model.permissions)]


def routes(urls):
    return [str(url.pattern) + f" {urls.app_name}:{url.name}" * bool(url.name) for url in urls.urlpatterns]


def surface():
    from outbox.core import jobs
    from outbox.documents.recording import EVENTS
    from outbox.monitoring import groups, panels

    announcements, granted = calls("announce"), groups.declared()
    models = [model._meta for app in apps.get_app_configs() if app.name in APPS for model in app.get_models()]
    permissions = [f"{model.app_label}.{codename}" for model in models for codename in codenames(model)]
    events = [ast.literal_eval(call.args[0]) for call in calls("log.info", "log.warning", "log.exception")]
    sections = {name: list(describe_module(import_module(name), announcements)) for name in MODULES}
    sections |= {name: routes(import_module(name)) for name in URLS}
    sections |= {
        "jobs": sorted(jobs.registry),
        "log events": sorted({*events, *EVENTS.values()}),
        "permissions": [
            " ".join([name, *(group for group in granted if name in granted[group])]) for name in sorted(permissions)
        ],
        "kinds of work, with their troubles and figures": [
            " ".join([name, *(each.name for each in (*panel.troubles, *panel.figures))])
            for name, panel in sorted(panels.registry.items())
        ],
    }
    return "\n".join(f"[{name}]\n" + "".join(f"{line}\n" for line in lines) for name, lines in sections.items())


def test_the_surface_is_as_it_was_pinned():
    assert surface().splitlines() == PINNED.read_text().splitlines()


def test_only_public_modules_export_names():
    def exports(tree):
        return any(isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__" for node in tree.body)

    assert {name for name, tree in sources().items() if exports(tree)} == set(MODULES)


@pytest.mark.parametrize("name", [*MODULES, *URLS])
def test_the_manual_names_all_that_is_public(name):
    exported = getattr(import_module(name), "__all__", [])
    attributes = " ".join(ATTRIBUTES[each] for each in exported if name.endswith(".models"))
    wanted = [name, *exported, *attributes.replace("objects.", "").split()]
    assert [each for each in wanted if not re.search(rf"\b{re.escape(each)}\b", manual())] == []


def test_every_app_has_the_same_modules():
    modules = sources()
    expected = ("api", "models", "jobs", "admin", "signals", "testing", "errors", "options", "panel", "checks")
    for app in APPS:
        commands = [name for name in modules if name.startswith(f"{app}.management.commands.")]
        assert commands == [f"{app}.management.commands.{app.rpartition('.')[2]}"]
        assert [name for name in expected if f"{app}.{name}" not in modules] == []


def test_only_admin_pages_need_the_admin():
    """Importing one registers it on the default site, which a host without django.contrib.admin does not have."""

    def imports_pages(tree):
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        names = [f"{node.module}.{each.name}." for node in imports for each in node.names]
        return any(name.startswith(f"{app}.admin.") for name in names for app in APPS)

    others = {name: tree for name, tree in sources().items() if not {"admin", "site"} & set(name.split("."))}
    assert [name for name, tree in others.items() if imports_pages(tree)] == []


def test_migrations_import_nothing_of_ours_and_read_no_setting():
    """They must go on working whatever becomes of our modules, and be the same for every host."""
    for name, tree in sources().items():
        if ".migrations." in name:
            assert not re.search(r"(?m)^(from|import) (outbox|escrow|capabilities|django\.conf)", ast.unparse(tree))


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    PINNED.write_text(surface())
