"""A remote's state and retry policy, in words."""

from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext, ngettext_lazy

from outbox.admin.display import badge
from outbox.admin.filters import ChoiceFilter
from outbox.core.english import translated
from outbox.core.schema import setting_name
from outbox.core.times import moment
from outbox.models import Remote
from outbox.monitoring.problems import STATES, Survey, state_of
from outbox.remotes.config import RemoteConfig

_UNITS: list[tuple[int, Any]] = [
    (86_400, ngettext_lazy("%(count)d day", "%(count)d days", "count")),
    (3600, ngettext_lazy("%(count)d hour", "%(count)d hours", "count")),
    (60, ngettext_lazy("%(count)d minute", "%(count)d minutes", "count")),
]

MODE_WAS_SET: dict[str, Any] = {
    Remote.Mode.ACTIVE: gettext_lazy("Resumed %(names)s."),
    Remote.Mode.PAUSED: gettext_lazy("Paused %(names)s."),
    Remote.Mode.OFF: gettext_lazy("Switched %(names)s off."),
}


def retry_summary(config: RemoteConfig) -> str:
    attempts = config.retry_attempts
    if attempts == 1:
        return _("1 attempt")
    seconds = sum(config.retry_policy.floor(failures) for failures in range(1, attempts))
    unit, span = next((each for each in _UNITS if seconds >= 2 * each[0]), (1, _("%(count)d s")))
    text = ngettext("%(count)d attempt over about %(span)s", "%(count)d attempts over about %(span)s", attempts)
    return text % {"count": attempts, "span": span % {"count": round(seconds / unit)}}


def condition_of(remote: Remote, survey: Survey) -> tuple[str, str, str]:
    """The tone and the label of the remote's badge, and a sentence that explains it."""
    match state_of(remote, is_failing=remote.pk in survey.failures):
        case "off":
            return "quiet", _("Off"), _("Nothing is queued or sent. What was already queued stays.")
        case "paused":
            return "warn", _("Paused"), _("Work is queued, and waits until the remote is resumed.")
        case "withdrawn":
            text = _("It is no longer in %(setting)s. Its backlog is kept.") % {
                "setting": setting_name("OUTBOX", "REMOTES")
            }
            return "bad", _("Withdrawn"), text
        case "down":
            text = _(
                "Down since %(since)s: %(error)s. No attempts are being spent. The next probe is due at %(probe)s."
            )
            times = {"since": moment(remote.down_since), "probe": moment(remote.probe_at)}
            return "bad", _("Down"), text % (times | {"error": translated(remote.last_error.rstrip("."))})
        case "waiting":
            return (
                "warn",
                _("Waiting"),
                _("It has asked us to send nothing until %(time)s.") % {"time": moment(remote.held_until)},
            )
        case "failing":
            return "bad", _("Failing"), translated(survey.failures[remote.pk].describe(remote))
    return "good", _("Active"), _("Work is sent as soon as it is due.")


def remote_badge(remote: Remote, survey: Survey) -> str:
    return badge(*condition_of(remote, survey)[:2])


class HealthFilter(ChoiceFilter):
    title = gettext_lazy("health")
    parameter_name = "health"
    labels = STATES

    def narrow(self, rows: Any, choice: str) -> Any:
        return rows.filter(pk__in=Survey().in_state(choice).values("pk"))
