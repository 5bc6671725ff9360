"""What staff do: plan a decision, commit it, retry it and check for drift. Only a test contacts the registry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django.db import transaction

from capabilities import catalogue, registry, signals
from capabilities.errors import AlreadyEnabled, InvalidArgument, InvalidConfig, NotEnabled, StalePlan
from capabilities.kinds import drift
from capabilities.models import ModuleDecision
from capabilities.options import options, read
from capabilities.reading import find_decision
from outbox.core import clock, db
from outbox.core.announcements import announce
from outbox.core.english import gettext_noop
from outbox.core.leases import copy_of_row
from outbox.core.text import is_storable
from outbox.engine.actions import probe_now
from outbox.engine.cluster import wake
from outbox.models import AuditEntry, Remote, logs
from outbox.remotes import lookup
from outbox.remotes.actions import RemoteCheck

MAX_REASON_LENGTH = 1000


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The decision that would be made if it were committed now."""

    slug: str
    version: str
    enabled: bool
    config: dict[str, Any]
    generation: int
    # Why it could not be sent to the registry at once. Empty if it could.
    hold: str


def plan_enable(slug: str, version: str, *, config: Mapping[str, Any] | None = None, delegate: object = None) -> Plan:
    """Raise what `enable` would raise, and write nothing."""
    module, present = catalogue.find(slug, version), find_decision(slug)
    check_can_enable(present)
    if delegate is not None:
        raise InvalidConfig(
            gettext_noop(
                "{module} cannot have a delegate: only modules that are served here can be enabled.", module=module
            )
        )
    return Plan(
        slug=slug,
        version=version,
        enabled=True,
        config=module.clean_config(config, did=options().did),
        generation=present.generation + 1 if present else 1,
        hold=registry.why_blocked(),
    )


def plan_disable(slug: str) -> Plan:
    """Raise what `disable` would raise, and write nothing."""
    present = _enabled(slug, find_decision(slug))
    return Plan(
        slug=slug,
        version=present.version,
        enabled=False,
        config=present.config,
        generation=present.generation + 1,
        hold=registry.why_blocked(),
    )


def enable(
    slug: str,
    version: str,
    *,
    actor: object,
    config: Mapping[str, Any] | None = None,
    delegate: object = None,
    reason: str | None = None,
    generation: int | None = None,
) -> ModuleDecision:
    """Switch a module on. `reason` is for the audit log alone.

    Given a plan's `generation`, it raises StalePlan if another decision has been made since that plan.
    """
    name, reason = name_of(actor), clean_reason(reason)
    plan = plan_enable(slug, version, config=config, delegate=delegate)
    _check_generation(slug, generation, plan.generation)
    with db.write_transaction():
        now = clock.now()
        terms = {"enabled": True, "version": version, "config": plan.config, "enabled_at": now, "enabled_by": name}
        # Of two first enables, the unique slug makes one wait for the other, and then find its row.
        decision, first = ModuleDecision.objects.select_for_update(no_key=True).get_or_create(
            slug=slug, defaults=terms | {"due_at": now, "owed_from": now}
        )
        if not first:
            check_can_enable(decision)
            _check_generation(slug, generation, decision.generation + 1)
            decision.write(**terms, **decision.restart_changes(), generation=decision.generation + 1)
        _publish(decision, "enabled", actor, reason)
    return decision


def disable(slug: str, *, actor: object, reason: str | None = None, generation: int | None = None) -> ModuleDecision:
    """Switch a module off. `reason` is kept, and is sent to the registry. `generation` is as for `enable`."""
    name, reason = name_of(actor), clean_reason(reason)
    plan_disable(slug)
    with db.write_transaction():
        decision = _enabled(slug, lock(slug))
        _check_generation(slug, generation, decision.generation + 1)
        terms = {"enabled": False, "disabled_at": clock.now(), "disabled_by": name, "reason": reason}
        decision.write(**terms, **decision.restart_changes(), generation=decision.generation + 1)
        _publish(decision, "disabled", actor, reason)
    return decision


def retry(slug: str, *, actor: object, reason: str | None = None) -> bool:
    """Make a projection due now. Returns False if it is already applied or is being sent."""
    name_of(actor)
    reason = clean_reason(reason)
    if not (find_decision(slug) or catalogue.served(str(slug))):
        raise catalogue.unknown(slug)
    with db.write_transaction():
        decision = lock(slug)
        if decision is None or decision.due_at is None or decision.is_in_flight:
            return False
        decision.write(due_at=clock.now())
        AuditEntry.of(decision, "retried", actor=actor, reason=reason).save()
        wake(registry.PROJECT)
        if (remote := lookup.find_remote(options().registry)) and remote.is_down:
            # Probe after the commit, because the remote must be locked before a decision is.
            transaction.on_commit(lambda: probe_now(remote), robust=True)
    return True


def check_drift(*, actor: object, reason: str | None = None) -> None:
    """Make the drift check due now. Its job compares the registry's list with our decisions."""
    name_of(actor)
    reason = clean_reason(reason)
    with db.write_transaction():
        AuditEntry.of(drift.check_within(0), "requested", actor=actor, reason=reason).save()
        wake(registry.DRIFT)


def check_registry(remote: Remote) -> RemoteCheck | None:
    """Test the whole path to the registry, if this is its remote and the transport is DIDComm."""
    ours, problems = read()
    if problems or remote.name != ours.registry or not ours.uses_didcomm:
        return None
    from capabilities.didcomm.diagnosis import diagnose

    if (check := diagnose(remote)).ok:
        with db.write_transaction():
            drift.check_again_if_failing()
            wake(registry.DRIFT)
    return check


def lock(slug: str) -> ModuleDecision | None:
    return ModuleDecision.objects.select_for_update(no_key=True).filter(slug=slug).first()


def check_can_enable(decision: ModuleDecision | None) -> None:
    if decision and decision.enabled:
        text = gettext_noop(
            "The module {slug} is already enabled, at version {version}. To change it, disable it first."
        )
        raise AlreadyEnabled(text.format(slug=decision.slug, version=decision.version))


def _check_generation(slug: str, planned: int | None, actual: int) -> None:
    if not (planned is None or type(planned) is int):
        raise InvalidArgument(f"The generation must be a whole number, not {type(planned).__name__}.")
    if planned not in {None, actual}:
        text = gettext_noop(
            "The module {slug} has been decided again since that plan: this would be generation {actual}, "
            "and not {planned}. Make a new plan."
        )
        raise StalePlan(text.format(slug=slug, actual=actual, planned=planned))


def _enabled(slug: str, decision: ModuleDecision | None) -> ModuleDecision:
    # A module that has left the catalogue can still be switched off.
    if decision and decision.enabled:
        return decision
    if decision or catalogue.served(str(slug)):
        raise NotEnabled(gettext_noop("The module {slug} is not enabled.", slug=slug))
    raise catalogue.unknown(slug)


def _publish(decision: ModuleDecision, action: str, actor: object, reason: str) -> None:
    detail = {"version": decision.version, "config": decision.config, "generation": decision.generation}
    AuditEntry.of(decision, action, actor=actor, reason=reason, **detail).save()
    wake(registry.PROJECT)
    announce(signals.module_changed, ModuleDecision, decision=copy_of_row(decision))


def name_of(actor: object) -> str:
    return logs.name_of(actor, InvalidArgument)


def clean_reason(reason: object) -> str:
    if not isinstance(reason, str | None):
        raise InvalidArgument(f"The reason must be text, not {type(reason).__name__}.")
    text = (reason or "").replace("\r\n", "\n").strip()
    if len(text) > MAX_REASON_LENGTH:
        raise InvalidArgument(gettext_noop("The reason is over {limit} characters.", limit=f"{MAX_REASON_LENGTH:,}"))
    if not is_storable(text):
        raise InvalidArgument(gettext_noop("The reason contains a NUL or a lone surrogate."))
    return text
