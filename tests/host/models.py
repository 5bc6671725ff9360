import uuid

from django.contrib.auth.models import AbstractBaseUser, BaseUserManager, PermissionsMixin
from django.db import models

from outbox.files.storage import WriteBehindStorage


class Member(AbstractBaseUser, PermissionsMixin):
    """A user with no username and no integer key."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    email = models.EmailField(unique=True)
    is_staff = models.BooleanField(default=True)

    objects = BaseUserManager()
    USERNAME_FIELD = "email"


class Invoice(models.Model):
    """A host's row that points at ours, with a hidden reverse relation."""

    notice = models.ForeignKey("outbox.Message", models.CASCADE, null=True, related_name="+")
    scan = models.FileField(storage=WriteBehindStorage("cloud"), upload_to="scans", blank=True)

    def __str__(self):
        return f"invoice {self.pk}"
