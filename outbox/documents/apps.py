from django.utils.translation import gettext_lazy as _

from outbox import loading


class DocumentsConfig(loading.App):
    name = "outbox.documents"
    label = "outbox_documents"
    verbose_name = _("Documents")
    outbox_groups = {"operator": ["resume_document", "retry_document", "close_document", "decide_envelope"]}
