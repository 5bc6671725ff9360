"""The actions that staff can take on remotes in the admin."""

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from outbox import api
from outbox.admin.base import Page, may, permission
from outbox.admin.forms import RenameForm, RotationForm, TestMessageForm
from outbox.admin.remote_states import MODE_WAS_SET
from outbox.core.english import translated
from outbox.errors import OutboxError, UnusableRemote
from outbox.models import Message, Remote


def _count_secrets(remote: Remote) -> int:
    try:
        return len(remote.get_endpoint().signing_secrets)
    except UnusableRemote:
        return 0


class RemoteActions(Page):
    actions = ["pause", "resume", "switch_off", "test", "send_test", "rotate", "retire", "rename", "remove"]

    has_pause_permission = permission("pause_remote")
    has_test_permission = permission("test_remote")
    has_rotate_permission = permission("rotate_remote")

    @admin.action(description=gettext_lazy("Pause"), permissions=["pause"])
    def pause(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse:
        effect = _("Work is still queued, but nothing is sent, polled or pushed until it is resumed.")
        return self._set_mode(request, rows, Remote.Mode.PAUSED, _("Pause %(names)s?"), effect)

    @admin.action(description=gettext_lazy("Resume"), permissions=["pause"])
    def resume(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse:
        return self._set_mode(
            request, rows, Remote.Mode.ACTIVE, _("Resume %(names)s?"), _("Queued work is sent at once.")
        )

    @admin.action(description=gettext_lazy("Switch off"), permissions=["change"])
    def switch_off(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse:
        effect = _("New messages are not queued, and are never sent. To keep them, pause it.")
        return self._set_mode(request, rows, Remote.Mode.OFF, _("Switch %(names)s off?"), effect, needs_reason=True)

    @admin.action(description=gettext_lazy("Test"), permissions=["test"])
    def test(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse:
        if remote := self.only_one(request, rows):
            try:
                check = api.check_remote(remote, actor=request.user)
                # A 404 shows that the remote is reachable, but not that its URL is right.
                level = messages.WARNING if (check.status or 0) >= 300 else messages.SUCCESS
                self.message_user(request, translated(check.text), level if check.ok else messages.ERROR)
            except OutboxError as error:
                self.message_user(request, translated(error), messages.ERROR)
        return HttpResponseRedirect(self.back(request))

    @admin.action(description=gettext_lazy("Send a test message"), permissions=["test"])
    def send_test(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse | None:
        if not (remote := self.only_one(request, rows)):
            return None

        def act(path: str, reason: str) -> str:
            message = api.send_test(remote, path, actor=request.user, reason=reason)
            return format_html("{} {}", _("It is queued."), self.link(_("Follow it"), Message, message.pk))

        effect = _(
            'A signed message of the type "waybill.test" goes ahead of the backlog, and is retried like any other.'
        )
        question = _("Send %(remote)s a test message?") % {"remote": remote}
        return self.confirmed(request, rows, act, question=question, effect=effect, form_class=TestMessageForm)

    @admin.action(description=gettext_lazy("Rotate the signing secret"), permissions=["rotate"])
    def rotate(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse | None:
        if not (remote := self.only_one(request, rows)):
            return None

        def act(secret: str, reason: str) -> str:
            api.rotate_secret(remote, secret, actor=request.user, reason=reason)
            if not (old := _count_secrets(Remote.objects.get(pk=remote.pk)) - 1):
                return _("Requests are now signed with this secret, and with no other.")
            return ngettext(
                "The new secret now signs beside the old one. Retire that once the receiver uses the new one.",
                "The new secret now signs beside the old ones. Retire those once the receiver uses the new one.",
                old,
            )

        effect = _("It has no signing secret yet. Requests are signed with this one from now on.")
        if count := _count_secrets(remote):
            effect = ngettext(
                "Requests are signed with the new secret and the old one until you retire that, so none is refused.",
                "Requests are signed with the new secret and the old ones until you retire those, so none is refused.",
                count,
            )
        question = _("Rotate the signing secret of %(remote)s?") % {"remote": remote}
        return self.confirmed(request, rows, act, question=question, effect=effect, form_class=RotationForm)

    @admin.action(description=gettext_lazy("Retire old secrets"), permissions=["rotate"])
    def retire(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse | None:
        if not (remote := self.only_one(request, rows)):
            return None

        def act(reason: str) -> str:
            count = api.retire_secrets(remote, actor=request.user, reason=reason)
            return (
                ngettext("%(count)d secret was retired.", "%(count)d secrets were retired.", count) % {"count": count}
                if count
                else ""
            )

        effect = _(
            "Only the newest secret signs from now on. A receiver that still uses an old one will refuse requests."
        )
        question = _("Retire the old secrets of %(remote)s?") % {"remote": remote}
        # After another rotation, the secret that would be left is not the one that staff had in mind.
        return self.confirmed(request, rows, act, question=question, effect=effect, shown=remote.sealed_secrets)

    @admin.action(description=gettext_lazy("Rename"), permissions=["change"])
    def rename(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse | None:
        if not (remote := self.only_one(request, rows)):
            return None

        def act(name: str, reason: str) -> str:
            api.rename_remote(remote, name, actor=request.user, reason=reason)
            return _("The remote %(old)s is now named %(new)s.") % {"old": remote.name, "new": name}

        effect = _(
            "It keeps its history, its backlog and its money. "
            "Code and settings that use the old name fail until they use the new one."
        )
        question = _("Rename %(remote)s?") % {"remote": remote}
        return self.confirmed(
            request, rows, act, question=question, effect=effect, shown=remote.name, form_class=RenameForm
        )

    @admin.action(description=gettext_lazy("Delete"), permissions=["change"])
    def remove(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse | None:
        if not (remote := self.only_one(request, rows)):
            return None

        def act(reason: str) -> str:
            api.delete_remote(remote, actor=request.user, reason=reason)
            return str(_("The remote %(remote)s was deleted.") % {"remote": remote.name})

        effect = _(
            "Its secrets, its messages with their keys, and its attempts are deleted too. "
            "A remote that is owed anything, or that holds money, cannot be deleted."
        )
        return self.confirmed(
            request, rows, act, question=_("Delete %(remote)s?") % {"remote": remote}, effect=effect, deletes=True
        )

    def _set_mode(
        self,
        request: HttpRequest,
        rows: QuerySet[Remote],
        mode: str,
        question: str,
        effect: str,
        needs_reason: bool = False,
    ) -> HttpResponse:
        if not may(request, "change_remote") and rows.filter(mode=Remote.Mode.OFF).exists():
            text = _("Nothing was done: only someone who may change remotes can switch one back on.")
            self.message_user(request, text, messages.ERROR)
            return HttpResponseRedirect(self.back(request))

        def act(reason: str) -> str:
            names = [remote.name for remote in rows if api.set_mode(remote, mode, actor=request.user, reason=reason)]
            return MODE_WAS_SET[mode] % {"names": ", ".join(names)} if names else ""

        rows = rows.exclude(mode=mode)
        question %= {"names": ", ".join(remote.name for remote in rows)}
        # A stale Resume must not switch on a remote that someone has since switched off.
        shown = [(remote.pk, remote.mode) for remote in rows]
        return self.confirmed(
            request, rows, act, question=question, effect=effect, shown=shown, needs_reason=needs_reason
        )
