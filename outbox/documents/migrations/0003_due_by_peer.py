from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("outbox_documents", "0002_document_peer_node")]

    operations = [
        migrations.RemoveIndex(model_name="document", name="outbox_document_due"),
        migrations.AddIndex(
            model_name="document",
            index=models.Index(
                condition=models.Q(due_at__isnull=False), fields=["peer", "due_at", "id"], name="outbox_document_due"
            ),
        ),
    ]
