from typing import Any

from django.db import migrations
from django.db.models import Q


def _side(node: Any, operations: Any, since: Any = None) -> dict[str, object] | None:
    """What the conflict's page showed of a node."""
    if node is None:
        return None
    if node.is_folder:
        return {"is_folder": True}
    uploads = operations.filter(node=node).exclude(blob="")
    if since and uploads.filter(created_at__gte=since, state="done").exists():
        # The application has replaced their file, so no content must match.
        return {"size": node.size, "version": "(replaced)"}
    if not since and (staged := uploads.filter(finished_at=None).order_by("pk").last()):
        return {"size": staged.size, "sha256": staged.sha256}
    sha256 = node.base_sha256 if node.base_version == node.seen_version else ""
    return {"size": node.size, "version": node.seen_version, "sha256": sha256}


def record_sides(apps: Any, schema_editor: Any) -> None:
    """For open conflicts, and for settled ones whose trash is still owed."""
    alias = schema_editor.connection.alias
    operations = apps.get_model("outbox_files", "PendingOp").objects.using(alias)
    trashes = operations.filter(kind="trash", finished_at=None)
    owed = Q(kept="ours", theirs__in=trashes.values("node")) | Q(kept="theirs", ours__in=trashes.values("node"))
    conflicts = apps.get_model("outbox_files", "Conflict").objects.using(alias)
    for conflict in conflicts.filter(Q(settled_at=None) | owed).select_related("ours", "theirs").iterator():
        ours, theirs = conflict.ours, conflict.theirs
        conflict.folder_id = (ours or theirs) and (ours or theirs).parent_id
        conflict.ours_shown = _side(ours, operations)
        conflict.theirs_shown = _side(theirs, operations, since=conflict.created_at)
        conflict.save()
        if conflict.kept:
            trashes.filter(node=theirs if conflict.kept == "ours" else ours).update(settles=conflict)


class Migration(migrations.Migration):
    # Apart from the new columns, since PostgreSQL cannot build an index in a transaction that has changed foreign keys.
    dependencies = [("outbox_files", "0003_conflict_sides")]

    operations = [migrations.RunPython(record_sides, migrations.RunPython.noop)]
