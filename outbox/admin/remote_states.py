"""A remote's state and retry policy, in words."""

from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from outbox.admin.display import badge
from outbox.admin.filters import ChoiceFilter
from outbox.core.schema import setting_name
from outbox.core.times import moment
from outbox.models import Remote
from outbox.monitoring.problems import STATES, Survey, state_of
from outbox.remotes.config import RemoteConfig


def retry_summary(config: RemoteConfig) -> str:
    attempts = config.retry_attempts
    if attempts == 1:
        return _("1 attempt")
    seconds = sum(config.retry_policy.floor(failures) for failures in range(1, attempts))
    for unit, text in (
        (86_400, _("%(attempts)d attempts over about %(span)d days")),
        (3600, _("%(attempts)d attempts over about %(span)d hours")),
        (60, _("%(attempts)d attempts over about %(span)d minutes")),
    ):
        if seconds >= 2 * unit:
            return text % {"attempts": attempts, "span": round(seconds / unit)}
    return _("%(attempts)d attempts over about %(span)d s") % {"attempts": attempts, "span": round(seconds)}


def condition_of(remote: Remote, survey: Survey) -> tuple[str, str, str]:
    """The tone and the label of the remote's badge, and a sentence that explains it."""
    match state_of(remote, is_failing=remote.pk in survey.failures):
        case "off":
            return "quiet", _("Off"), _("Nothing is queued or sent. What was already queued stays.")
        case "paused":
            return "warn", _("Paused"), _("Work is queued, and waits until the remote is resumed.")
        case "withdrawn":
            text = _("It is no longer in %s. Its backlog is kept.") % setting_name("OUTBOX", "REMOTES")
            return "bad", _("Withdrawn"), text
        case "down":
            text = _(
                "Down since %(since)s: %(error)s. No attempts are being spent. The next probe is due at %(probe)s."
            )
            times = {"since": moment(remote.down_since), "probe": moment(remote.probe_at)}
            return "bad", _("Down"), text % (times | {"error": remote.last_error.rstrip(".")})
        case "waiting":
            return "warn", _("Waiting"), _("It has asked us to send nothing until %s.") % moment(remote.held_until)
        case "failing":
            return "bad", _("Failing"), survey.failures[remote.pk].describe(remote)
    return "good", _("Active"), _("Work is sent as soon as it is due.")


def remote_badge(remote: Remote, survey: Survey) -> str:
    return badge(*condition_of(remote, survey)[:2])


class HealthFilter(ChoiceFilter):
    title = gettext_lazy("health")
    parameter_name = "health"
    labels = STATES

    def narrow(self, rows: Any, choice: str) -> Any:
        return rows.filter(pk__in=Survey().in_state(choice).values("pk"))
