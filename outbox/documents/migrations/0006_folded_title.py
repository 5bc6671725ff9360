import unicodedata
from typing import Any

from django.db import migrations, models


def fold_titles(apps: Any, schema_editor: Any) -> None:
    documents = apps.get_model("outbox_documents", "Document").objects.using(schema_editor.connection.alias)
    for pk, title in list(documents.values_list("pk", "title")):
        documents.filter(pk=pk).update(folded_title=unicodedata.normalize("NFKC", title).casefold()[:200])


class Migration(migrations.Migration):
    dependencies = [("outbox_documents", "0005_healing")]

    operations = [
        migrations.RemoveIndex(model_name="document", name="outbox_document_title"),
        migrations.AddField(
            model_name="document",
            name="folded_title",
            field=models.CharField(default="", editable=False, max_length=200),
            preserve_default=False,
        ),
        migrations.AddIndex(
            model_name="document",
            index=models.Index(fields=["folded_title"], name="outbox_document_folded_title"),
        ),
        migrations.RunPython(fold_titles, migrations.RunPython.noop),
    ]
