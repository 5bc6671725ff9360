from django.utils.translation import gettext_lazy as _

from outbox import loading


class FilesConfig(loading.App):
    name = "outbox.files"
    label = "outbox_files"
    verbose_name = _("Files")
    outbox_groups = {"operator": ["retry_pendingop", "release_pendingop", "settle_conflict"]}
