from django.db import models


class LoginCount(models.Model):
    """Counts consecutive failed logins from an address, for a name, or for a name from an address."""

    # This is a keyed hash, because people sometimes type their password as their name.
    key = models.CharField(max_length=64, unique=True)
    failures = models.PositiveIntegerField(default=0)
    tried_at = models.DateTimeField()
    # Whether this name has logged in from this address.
    known = models.BooleanField(default=False)
    expires_at = models.DateTimeField(db_index=True)

    class Meta:
        app_label = "waybill"
        default_permissions = ()

    def __str__(self) -> str:
        return self.key
