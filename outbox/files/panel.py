"""The files panel, for the overview, the metrics, the alerts and retention."""

from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from outbox.files import saved
from outbox.files.models import Conflict, Node, PendingOp
from outbox.monitoring.panels import Figure, Lookup, Panel, Trouble, retrying
from outbox.monitoring.retention import Trimmer


def _trim(trimmer: Trimmer) -> None:
    trimmer.delete("file_operations", PendingOp.objects.filter(finished_at__lt=trimmer.old))
    settled = Conflict.objects.filter(created_at__lt=trimmer.old, settled_at__lt=trimmer.old)
    trimmer.delete("file_conflicts", settled.exclude(saved.IN_USE))
    # A folder is deleted only once no row refers to it, so each run deletes one level of a tree.
    trimmer.delete("removed_files", Node.objects.filter(removed_at__lt=trimmer.old, remote_parent=None))


FILES = Panel(
    name="files",
    title=_("Files"),
    model=PendingOp,
    owed=PendingOp.objects.owed,
    retrying=retrying(PendingOp.objects.owed),
    stopped=Q(waits_for=PendingOp.WaitsFor.RELEASE),
    troubles=[
        Trouble(
            name="failing",
            title=_("Failing file operations"),
            rows=PendingOp.objects.needing_attention,
            since="alarm_at",
            advice=_("Nothing is lost, and they are tried again by themselves. Fix the cause that each one shows."),
        ),
        Trouble(
            name="conflicts",
            title=_("File conflicts"),
            rows=Conflict.objects.needing_attention,
            since="created_at",
            why=lambda conflict: f"{conflict.get_cause_display()} {conflict.change}".strip(),
            advice=_("Both sides have been kept. Choose which should stay."),
        ),
    ],
    figures=[Figure(name="held", title=_("Held files"), rows=PendingOp.objects.held)],
    lookups=[Lookup(Node, names=["name"]), Lookup(PendingOp, names=["path"]), Lookup(Conflict, names=["path"])],
    trim=_trim,
)

PANELS = (FILES,)
