from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("outbox_files", "0008_name_search")]

    operations = [migrations.RemoveConstraint(model_name="node", name="outbox_node_provisional_folder")]
