import json
import sys
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError, CommandParser

from capabilities import api, catalogue, registry, values
from capabilities.models import ModuleDecision
from capabilities.options import options as settings
from capabilities.proofs import SigningKey, new_secret_key
from capabilities.reading import STATUSES
from outbox.management.subcommands import Subcommands, actor, add_subcommand


class Command(Subcommands):
    help = "Switch modules on and off, and see how far each decision has got to the registry."
    # `keygen` is how a bad or missing key is mended, so the checks wait until the sub-command is known.
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        group = parser.add_subparsers(required=True, metavar="subcommand")
        listing = add_subcommand(group, "list", list_modules)
        listing.add_argument("--status", type=_typed, choices=STATUSES, default="all")
        listing.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

        on, off = add_subcommand(group, "enable", enable), add_subcommand(group, "disable", disable)
        again = add_subcommand(group, "retry", retry)
        on.add_argument("module", type=_typed, help="as git-trust, or git-trust@0.1")
        on.add_argument("module_version", type=_typed, nargs="?", metavar="version", help="if several are served")
        on.add_argument("--config", help="a JSON object, @FILE, or - for standard input")
        for each in (off, again):
            each.add_argument("module", type=_typed)
        for each in (on, off):
            each.add_argument("--plan", action="store_true", help="say what would be decided, and write nothing")
        for each in (on, off, again, add_subcommand(group, "check-drift", check_drift)):
            each.add_argument("--reason", help="for the audit log")
        add_subcommand(group, "keygen", keygen)
        add_subcommand(group, "identity", identity)

    def handle(self, *args: Any, **options: Any) -> None:
        if options["run"] is keygen:
            keygen(self)
        else:
            self.check()
            super().handle(*args, **options)


def _typed(text: str) -> str:
    return text.strip().lower()


def list_modules(command: Subcommands, *, status: str, as_json: bool, **options: Any) -> None:
    """Show the modules, with each one's decision and projection."""
    listings = api.list_modules(status)
    if as_json:
        names = ("slug", "version", "title", "enabled", "state", "why")
        command.stdout.write(json.dumps([{name: getattr(each, name) for name in names} for each in listings], indent=2))
        return
    command.table(
        ["MODULE", "VERSION", "ENABLED", "PROJECTION", "WHY"],
        [[each.slug, each.version, "yes" if each.enabled else "no", each.state or "-", each.why] for each in listings],
    )


def enable(
    command: Subcommands, *, module: str, module_version: str | None, config: str | None, **options: Any
) -> None:
    """Switch a module on."""
    slug, _, version = module.partition("@")
    if version and module_version and version != module_version:
        raise CommandError(f"Two versions are given: {version!r} and {module_version!r}.")
    version, given = version or module_version or _only_version(slug), _config(config)
    if options["plan"]:
        _show_plan(command, api.plan_enable(slug, version, config=given))
    else:
        _show(command, api.enable(slug, version, actor=actor(), config=given, reason=options["reason"]))


def disable(command: Subcommands, *, module: str, reason: str | None, plan: bool, **options: Any) -> None:
    """Switch a module off. The reason is sent to the registry too."""
    if plan:
        _show_plan(command, api.plan_disable(module))
    else:
        _show(command, api.disable(module, actor=actor(), reason=reason))


def retry(command: Subcommands, *, module: str, reason: str | None, **options: Any) -> None:
    """End a projection's wait."""
    if not api.retry(module, actor=actor(), reason=reason):
        raise CommandError(f"{module} is not waiting: it is undecided, applied or being sent.")
    command.stdout.write(f"{module} is due now. {registry.hold()}".strip())


def check_drift(command: Subcommands, *, reason: str | None, **options: Any) -> None:
    """Have the registry's list compared with our decisions, by qcluster or `outbox drain`."""
    api.check_drift(actor=actor(), reason=reason)
    command.stdout.write(f"The check is due now. {registry.hold()}".strip())


def keygen(command: Subcommands) -> None:
    """Make a signing key and its did:key, and print them as JSON for CAPABILITIES. Nothing is stored."""
    secret = new_secret_key()
    command.stdout.write(json.dumps({"DID": SigningKey(secret).did, "SIGNING_KEY": secret}))


def identity(command: Subcommands, **options: Any) -> None:
    """Show what a registry must know to trust us: our DID, the key's id and the public key."""
    ours = settings()
    if ours.signing_key is None:
        raise CommandError("CAPABILITIES['SIGNING_KEY'] is not set. `capabilities keygen` makes one.")
    command.stdout.write(f"DID         {ours.did}\nKey id      {ours.key_id}\nPublic key  {ours.signing_key.public}")


def _only_version(slug: str) -> str:
    versions = [module.version for module in catalogue.served(slug)]
    if not versions:
        raise catalogue.unknown(slug)
    if len(versions) > 1:
        raise CommandError(f"Say which version of {slug}: {', '.join(versions)}.")
    return versions[0]


def _config(given: str | None) -> Any:
    if given is None:
        return None
    try:
        if given == "-":
            return values.loads(sys.stdin.buffer.read(values.MAX_TYPED + 1))
        if given.startswith("@"):
            with Path(given[1:]).expanduser().open("rb") as file:
                return values.loads(file.read(values.MAX_TYPED + 1))
        return values.loads(given)
    except OSError as error:
        raise CommandError(f"Cannot read {given[1:]!r}: {error.strerror}.") from None
    except ValueError as error:
        raise CommandError(f"The config {error}.") from None


def _show_plan(command: Subcommands, plan: api.Plan) -> None:
    what = f"enabled with the config {json.dumps(plan.config)}" if plan.enabled else "disabled"
    command.stdout.write(f"{plan.slug}@{plan.version} would be {what}, as generation {plan.generation}.")
    command.stdout.write(f"It would stay pending. {plan.hold}" if plan.hold else "It would be sent to the registry.")


def _show(command: Subcommands, decision: ModuleDecision) -> None:
    what = "enabled" if decision.enabled else "disabled"
    command.stdout.write(f"{decision.slug}@{decision.version} is {what}, as generation {decision.generation}.")
    command.stdout.write(f"Its projection is {decision.state}. {decision.why}")
