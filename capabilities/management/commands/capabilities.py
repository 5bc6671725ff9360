import json
from typing import Any

from django.core.management.base import CommandError

from capabilities import api, catalogue, keys, registry, values
from capabilities.models import ModuleDecision
from capabilities.options import NEEDS_EXTRA, has_didcomm
from capabilities.options import options as settings
from capabilities.proofs import SigningKey, new_secret_key
from capabilities.reading import STATUSES
from outbox.core.english import in_english
from outbox.management import arguments, inputs
from outbox.management.subcommands import Group, Subcommands, actor


class Command(Subcommands):
    help = "Switch modules on and off, and see whether the registry has each decision."

    def add_subcommands(self, group: Group) -> None:
        parser = group.add("list", list_modules)
        parser.add_argument("--status", type=arguments.word, choices=STATUSES, default="all", help="which ones (all)")
        arguments.add_json(parser)
        for run in (enable, disable, retry):
            parser = group.add(run.__name__, run)
            example = "as git-trust, or git-trust@0.1" if run is enable else "as git-trust"
            parser.add_argument("module", type=arguments.word, metavar="MODULE", help=example)
            if run is enable:
                parser.add_argument("--config", metavar="JSON", help="an object; or @FILE, or - for standard input")
            if run is not retry:
                arguments.add_dry_run(parser)
                parser.add_argument(
                    "--generation", type=int, metavar="N", help="as --dry-run showed; refuse if it was decided since"
                )
            arguments.add_reason(parser)
        arguments.add_reason(group.add("check-drift", check_drift))
        group.add("keygen", keygen).add_argument(
            "--agreement",
            choices=keys.CURVES,
            metavar="CURVE",
            help="make a DIDComm key too: X25519, P-256 or secp256k1",
        )
        group.add("identity", identity)
        group.add("did-document", did_document)

    def prepare(self, **options: Any) -> None:
        # `keygen` is used to fix a bad or missing key, so it must work without valid settings or a database.
        if options["run"] is not keygen:
            super().prepare(**options)


def list_modules(command: Subcommands, *, status: str, as_json: bool, **options: Any) -> None:
    """Show the modules, with each one's decision and projection."""
    names = ("slug", "version", "title", "enabled", "state", "why")
    command.table(
        names, [[getattr(each, name) for name in names] for each in api.list_modules(status)], as_json=as_json
    )


def enable(command: Subcommands, *, module: str, config: str | None, dry_run: bool, **options: Any) -> None:
    """Switch a module on."""
    slug, _, version = module.partition("@")
    version, given = version or _only_version(slug), _config(config)
    if dry_run:
        _show_plan(command, api.plan_enable(slug, version, config=given))
    else:
        reason, generation = options["reason"], options["generation"]
        _show(command, api.enable(slug, version, actor=actor(), config=given, reason=reason, generation=generation))


def disable(command: Subcommands, *, module: str, reason: str, dry_run: bool, **options: Any) -> None:
    """Switch a module off. The reason is sent to the registry too."""
    if dry_run:
        _show_plan(command, api.plan_disable(module))
    else:
        _show(command, api.disable(module, actor=actor(), reason=reason, generation=options["generation"]))


def retry(command: Subcommands, *, module: str, reason: str, **options: Any) -> None:
    """Retry a projection now, without waiting for its backoff."""
    if not api.retry(module, actor=actor(), reason=reason):
        raise CommandError(f"{module} is not waiting: it is undecided, applied or being sent.")
    with in_english():
        command.stdout.write(f"{module} is due now. {registry.why_blocked()}".strip())


def check_drift(command: Subcommands, *, reason: str, **options: Any) -> None:
    """Request a drift check, which qcluster or `outbox drain` then runs."""
    api.check_drift(actor=actor(), reason=reason)
    with in_english():
        command.stdout.write(f"The check is due now. {registry.why_blocked()}".strip())


def keygen(command: Subcommands, *, agreement: str | None, **options: Any) -> None:
    """Make a signing key and its DID, and print them as JSON for CAPABILITIES. Nothing is stored."""
    secret = new_secret_key()
    made = {"DID": SigningKey(secret).did, "SIGNING_KEY": secret}
    if agreement:
        made["AGREEMENT_KEY"] = keys.new_agreement_key(agreement)
        # A did:key has room for one key. A did:peer:2 has both, as #key-1 and #key-2, and needs no publishing either.
        made["DID"] = f"did:peer:2.V{SigningKey(secret).public}.E{keys.AgreementKey(made['AGREEMENT_KEY']).public}"
    command.stdout.write(json.dumps(made))


def identity(command: Subcommands, **options: Any) -> None:
    """Show what a registry must know to trust us: our DID, the key's id and the public key."""
    ours, key = settings(), settings().required_signing_key
    command.stdout.write(f"DID         {ours.did}\nKey id      {ours.key_id}\nPublic key  {key.public}")


def did_document(command: Subcommands, **options: Any) -> None:
    """Print our DID document, to publish as the did.json of a did:web. It has only public keys."""
    # A missing key is reported before a missing extra.
    _ = settings().required_signing_key
    if not has_didcomm():
        raise CommandError(f"This command {NEEDS_EXTRA}")
    from capabilities.didcomm.identity import document

    command.stdout.write(json.dumps(document(), indent=2))


def _only_version(slug: str) -> str:
    versions = [module.version for module in catalogue.served(slug)]
    if not versions:
        raise catalogue.unknown(slug)
    if len(versions) > 1:
        raise CommandError(f"Say which version: {' or '.join(f'{slug}@{version}' for version in versions)}.")
    return versions[0]


def _config(given: str | None) -> Any:
    if given is None:
        return None
    file = inputs.file_named_by(given)
    try:
        return values.loads(given if file is None else inputs.read_text(file, limit=values.MAX_TYPED))
    except ValueError as error:
        raise CommandError(f"The config {error}.") from None


def _show_plan(command: Subcommands, plan: api.Plan) -> None:
    what = f"enabled with the config {json.dumps(plan.config)}" if plan.enabled else "disabled"
    command.stdout.write(f"{plan.slug}@{plan.version} would be {what}, as generation {plan.generation}.")
    command.stdout.write(f"It would stay pending. {plan.hold}" if plan.hold else "It would be sent to the registry.")


def _show(command: Subcommands, decision: ModuleDecision) -> None:
    what = "enabled" if decision.enabled else "disabled"
    command.stdout.write(f"{decision.slug}@{decision.version} is {what}, as generation {decision.generation}.")
    with in_english():
        command.stdout.write(f"Its projection is {decision.state}. {decision.why}")
