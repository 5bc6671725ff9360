from django.db import models


class StagedChunk(models.Model):
    """A piece of a blob that is staged in the database. It refers to no row that could be locked."""

    blob = models.CharField(max_length=64)
    number = models.IntegerField()
    data = models.BinaryField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="outbox_chunk_once", fields=["blob", "number"])]

    def __str__(self) -> str:
        return f"{self.blob} #{self.number}"


class StagingFolder(models.Model):
    """A folder that `STAGING_DIR` has named. Its blobs are still found after the setting has changed."""

    # Not unique, or one first write would wait for another's transaction.
    path = models.TextField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(name="outbox_staging_folder", fields=["path"])]

    def __str__(self) -> str:
        return self.path
