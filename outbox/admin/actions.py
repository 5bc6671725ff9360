"""The actions of a page: ask first, act on exactly what was confirmed, and say what came of it."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin import helpers
from django.core.exceptions import BadRequest, PermissionDenied, ValidationError
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.utils.translation import get_language
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_variables

from outbox.admin import confirmations
from outbox.admin.display import admin_url, grouped
from outbox.admin.forms import ReasonForm
from outbox.core import bulk, clock
from outbox.core.english import in_english, translated
from outbox.core.text import storable
from outbox.engine import bulk_actions, left_alone
from outbox.errors import OutboxError
from outbox.models import BulkAction, Confirmation
from outbox.models.logs import name_of, translate_label

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

# An action runs as a job if it has more rows than this, or more of those that are changed one by one.
MAX_AT_ONCE = 2000
MAX_ONE_BY_ONE = 100
_MAX_KEY = 2**63 - 1


class BadQuery(BadRequest):
    pass


def counted(plural: Any, count: int) -> str:
    """Fill `ngettext_lazy(..., "count")`. The number chooses the form, and is written with separators."""
    return str(plural % {"count": _Count(count)})


class _Count(int):
    def __str__(self) -> str:
        return grouped(int(self))


def number_of(model: type[Model], count: int) -> str:
    return f"{grouped(count)} {model._meta.verbose_name if count == 1 else model._meta.verbose_name_plural}"


def left_sentences(model: type[Model], left: left_alone.Left) -> list[str]:
    text = _("Left alone: %(rows)s (%(names)s). %(why)s")
    sentences = []
    for why, (count, names) in left.items():
        shown = [translate_label(model, name) for name in names] + ["…"] * (count > len(names))
        sentences.append(text % {"rows": number_of(model, count), "names": ", ".join(shown), "why": translated(why)})
    return sentences


def _action_name(request: HttpRequest) -> str:
    # A list can show the action menu twice, and one of the two values is then empty.
    return next(filter(None, request.POST.getlist("action")), "")


def _batches(rows: QuerySet[Any], shown: Mapping[int, object] | None, size: int) -> list[bulk_actions.Batch]:
    """A batch has the rows of one remote, so that its transaction locks only that remote."""
    remote = "remote_id" if hasattr(rows.model, "remote_id") else "pk"
    pairs = [(key if remote != "pk" else 0, pk) for key, pk in rows.order_by().values_list(remote, "pk")]
    batches: list[bulk_actions.Batch] = []
    for _remote, group in groupby(sorted(pairs), lambda pair: pair[0]):
        chosen = ((pk, shown[pk] if shown else None) for _key, pk in group if shown is None or pk in shown)
        while batch := list(islice(chosen, size)):
            batches.append(batch)
    return batches


class ActionPage(ModelAdmin):
    # The field that has the subject of a row's audit entries.
    audited = "pk"

    def url(self, model: type[Model], pk: object = None) -> str:
        return admin_url(self.admin_site, model, pk)

    @sensitive_variables()
    def response_action(self, request: HttpRequest, queryset: QuerySet[Any], *args: Any, **kwargs: Any) -> Any:
        # The stock admin answers a forbidden action as if none had been chosen.
        if set(request.POST.getlist("action")) - {"", *self.get_actions(request)}:
            raise PermissionDenied
        for key in request.POST.getlist(helpers.ACTION_CHECKBOX_NAME):
            self._key(key)
        if confirmations.FIELD in request.POST:
            if not (confirmation := confirmations.posted(request, self._action_label(request))):
                return self._already_confirmed(request)
            vars(request)["confirmation"] = confirmation
            queryset = confirmations.narrow(queryset, confirmation.keys)
        return super().response_action(request, queryset, *args, **kwargs)

    def _key(self, text: Any) -> Any:
        with contextlib.suppress(ValidationError):
            key = self.opts.pk.to_python(text)
            if abs(key) <= _MAX_KEY if isinstance(key, int) else "\0" not in text:
                return key
        raise BadQuery

    def only_one(self, request: HttpRequest, rows: QuerySet[Any]) -> Any:
        """The row for a single-row action. Unless exactly one is selected, show an error and return None."""
        if len(chosen := list(rows[:2])) == 1:
            return chosen[0]
        if not chosen and len(ticked := self._ticked(request)) == 1:
            # It has been deleted, or no longer matches the list's filter.
            self.message_user(request, _("Nothing was done."), messages.WARNING)
            self._explain(request, ticked, None)
            return None
        self.message_user(request, _("Choose exactly one %(row)s.") % {"row": self.opts.verbose_name}, messages.ERROR)
        return None

    def confirmed(
        self,
        request: HttpRequest,
        rows: QuerySet[Any],
        act: Callable[..., str | HttpResponse],
        *,
        question: str | Callable[[int], str],
        effect: str,
        shown: object = None,
        needs_reason: bool = False,
        deletes: bool = False,
        form_class: type[ReasonForm] = ReasonForm,
        explains: bool = True,
        names_rows: bool = False,
    ) -> HttpResponse:
        """Run an action in two steps: ask, then call `act` with the form's values and show what it returns.

        `rows` are those that the action would change, and `question` may be a function of their number. On the second
        step the action is given no others. `shown` is whatever else the page shows: if that changes, it asks again.
        An action that `deletes` its rows ends on the list. Unless `explains` is off, the page says why it leaves any of
        the chosen rows alone. `act` returns "" if someone else has left it nothing to do.
        """
        keys, back = list(rows.order_by().values_list("pk", flat=True)), self.back(request)
        confirmation: Confirmation | None = getattr(request, "confirmation", None)
        dropped = set(confirmation.keys if confirmation else self._ticked(request)).difference(keys)
        since = confirmation.asked_at if confirmation else None
        explain = partial(self._explain, request, dropped if explains else (), since)
        if not keys:
            text = _("Nothing was done: this action does not apply to any of the chosen %(rows)s as they are now.")
            self.message_user(request, text % {"rows": self.opts.verbose_name_plural}, messages.WARNING)
            explain()
            return HttpResponseRedirect(back)
        form = form_class(request.POST if confirmation and "confirmed" in request.POST else None)
        form.fields["reason"].required = needs_reason or deletes
        fingerprint = confirmations.fingerprint(shown)
        if confirmation and confirmation.shown != fingerprint:
            confirmation = None
            if form.is_bound:
                form.add_error(None, _("This has changed since you were asked. Check it, and confirm again."))
        if confirmation and form.is_valid():
            if not confirmations.use(confirmation):
                return self._already_confirmed(request)
            try:
                if isinstance(result := act(**form.cleaned_data), HttpResponse):
                    return result
                if result:
                    self.message_user(request, result, messages.SUCCESS)
                else:
                    self.message_user(request, _("Nothing was done."), messages.WARNING)
                    self._explain(request, keys, since)
                explain()
                return HttpResponseRedirect(self.url(self.model) if deletes else back)
            except OutboxError as error:
                confirmation = None
                form.add_error(None, translated(error))
        explain()
        if confirmation:
            Confirmation.objects.filter(pk=confirmation.pk).update(keys=keys)
        else:
            confirmation = Confirmation.objects.create(
                action=self._action_label(request), keys=keys, shown=fingerprint, asked_at=clock.now()
            )
        action = _action_name(request)
        names = (helpers.ACTION_CHECKBOX_NAME, "select_across", "from_row")
        kept: list[Any] = [(name, value) for name in names for value in request.POST.getlist(name)]
        kept += [("action", action), (confirmations.FIELD, confirmation.pk)]
        title = question(len(keys)) if callable(question) else question
        context = {"title": title, "effect": effect, "form": form, "back": back, "kept": kept}
        context |= {"names": self._names(keys), "has_more": len(keys) > left_alone.NAMES} if names_rows else {}
        return self._render(request, "confirm", context | {"button": getattr(self, action).short_description})

    def confirm_change(
        self,
        request: HttpRequest,
        rows: QuerySet[Any],
        change: Callable[..., Any],
        *,
        question: Any,
        done: Any,
        arguments: Mapping[str, object] | None = None,
        shown: Mapping[int, object] | None = None,
        check: Callable[..., object] | None = None,
        batch: int | None = None,
        is_atomic: bool = True,
        is_slow: bool = False,
        audited: str = "",
        **asking: Any,
    ) -> HttpResponse:
        """Like `confirmed`, for any number of rows. If they are many, or it `is_slow`, a job changes them.

        `change` is a module's function, as `bulk_actions.perform` describes. The form's values join its `arguments`,
        with times as ISO text, once `check` has seen them. `shown` is JSON for each row. `batch` is the number of rows
        in one call, if `change` takes them one by one. `question` and `done` are for `counted`.
        """

        def act(reason: str, **values: Any) -> HttpResponse:
            if check:
                check(**values)
            given = {**(arguments or {}), **values}.items()
            confirmation, batches = vars(request)["confirmation"], _batches(rows, shown, batch or bulk.BATCH)
            action = BulkAction(
                **self._who_and_what(request),
                audited=audited or self.audited,
                function=f"{change.__module__}.{change.__name__}",
                arguments={name: each.isoformat() if isinstance(each, datetime) else each for name, each in given},
                is_atomic=is_atomic,
                reason=storable(reason),
                asked_at=confirmation.asked_at,
                total=len(confirmation.keys),
            )
            dropped = dict.fromkeys(
                set(confirmation.keys).difference(pk for each in batches for pk, _shown in each), ""
            )
            action.reached = len(dropped)
            is_large = action.total > (MAX_ONE_BY_ONE if batch else MAX_AT_ONCE) or len(batches) > MAX_ONE_BY_ONE
            left_alone.explain(action.left, self.model, dropped, since=action.asked_at, audited=action.audited)
            if (is_large or is_slow) and self.url(BulkAction):
                bulk_actions.start(action, batches, request.user)
                return HttpResponseRedirect(self.url(BulkAction, action.pk))
            self._change_now(request, action, batches, done)
            return HttpResponseRedirect(self.url(self.model) if asking.get("deletes") else self.back(request))

        return self.confirmed(
            request, rows, act, question=lambda count: counted(question, count), shown=shown, names_rows=True, **asking
        )

    def _who_and_what(self, request: HttpRequest) -> dict[str, Any]:
        action = getattr(self, _action_name(request))
        codename = getattr(getattr(self, f"has_{action.allowed_permissions[0]}_permission"), "codename", "")
        with in_english():
            name = str(action.short_description)
        return {
            "name": name,
            "subject_type": self.opts.label_lower,
            "actor": name_of(request.user),
            "actor_id": str(request.user.pk),
            "permission": codename and f"{self.opts.app_label}.{codename}",
            "is_staff": getattr(request.user, "is_staff", False),
            "language": get_language() or "",
        }

    def _change_now(
        self, request: HttpRequest, action: BulkAction, batches: list[bulk_actions.Batch], done: Any
    ) -> None:
        pks = [pk for batch in batches for pk, _shown in batch]
        names = self._names(pks) if len(pks) <= left_alone.NAMES else []
        for number, batch in enumerate(batches, start=1):
            began = time.monotonic()
            bulk_actions.perform(action, batch, request.user)
            if number < len(batches):
                bulk.let_others_write(began)
        if action.changed:
            named = f" ({', '.join(names)})" if len(names) == action.changed else ""
            self.message_user(request, counted(done, action.changed) + named, messages.SUCCESS)
        else:
            self.message_user(request, _("Nothing was done."), messages.WARNING)
        for sentence in left_sentences(self.model, action.left):
            self.message_user(request, sentence, messages.WARNING)

    def _names(self, pks: list[int]) -> list[str]:
        """The names of the first few of these rows."""
        first = self.model._base_manager.filter(pk__in=sorted(pks)[: left_alone.NAMES])
        return [str(row) for row in first.order_by("pk")]

    def _ticked(self, request: HttpRequest) -> list[Any]:
        is_all = request.POST.get("select_across") == "1"
        return [] if is_all else [self._key(key) for key in request.POST.getlist(helpers.ACTION_CHECKBOX_NAME)]

    def _explain(self, request: HttpRequest, pks: Iterable[int], since: datetime | None) -> None:
        left: left_alone.Left = {}
        left_alone.explain(left, self.model, dict.fromkeys(pks, ""), since=since, audited=self.audited)
        for sentence in left_sentences(self.model, left):
            self.message_user(request, sentence, messages.WARNING)

    def asked_at(self, request: HttpRequest) -> datetime:
        """When the confirmation page for this request was shown, or now if it has not been shown yet."""
        confirmation: Confirmation | None = getattr(request, "confirmation", None)
        return confirmation.asked_at if confirmation else clock.now()

    def _action_label(self, request: HttpRequest) -> str:
        return f"{self.opts.label_lower}.{_action_name(request)}"

    def _already_confirmed(self, request: HttpRequest) -> HttpResponse:
        text = _("That page had already been confirmed, or was over a day old. Nothing more was done.")
        self.message_user(request, text, messages.WARNING)
        return HttpResponseRedirect(self.back(request))

    def back(self, request: HttpRequest) -> str:
        """The page that an action was started from."""
        if "from_row" in request.POST and helpers.ACTION_CHECKBOX_NAME in request.POST:
            return self.url(self.model, request.POST[helpers.ACTION_CHECKBOX_NAME])
        return request.get_full_path()

    def _render(self, request: HttpRequest, name: str, context: dict[str, Any], status: int = 200) -> HttpResponse:
        request.current_app = self.admin_site.name
        context = self.admin_site.each_context(request) | {"opts": self.opts, "media": self.media} | context
        return TemplateResponse(request, f"admin/outbox/{name}.html", context, status=status)
