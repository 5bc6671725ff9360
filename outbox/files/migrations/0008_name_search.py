from django.db import migrations, models
from django.db.models.functions import Lower


class Migration(migrations.Migration):
    dependencies = [("outbox_files", "0007_row_locks")]

    operations = [migrations.AddIndex(model_name="node", index=models.Index(Lower("name"), name="outbox_node_search"))]
