from django.db import models


class ReadyGroup(models.Model):
    """What `migrate` has done for one ready-made group, so that it does each thing only once.

    It has no foreign key, because django.contrib.auth need not be installed.
    """

    role = models.CharField(max_length=16, unique=True)
    group_id = models.BigIntegerField()
    group_name = models.CharField(max_length=150)
    granted = models.JSONField(default=list)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.group_name
