"""Rows that are written once."""

from typing import Any, ClassVar, NoReturn, Self, TypeVar

from django.db import NotSupportedError, models

M = TypeVar("M", bound=models.Model)


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotSupportedError("These rows are append-only.")


class AppendOnlyQuerySet(models.QuerySet[M]):
    update = delete = refuse


class AppendOnlyManager(models.Manager[M]):
    def get_queryset(self) -> AppendOnlyQuerySet[M]:
        return AppendOnlyQuerySet(self.model, using=self._db)


class AppendOnly(models.Model):
    """The ORM refuses to change or delete a row. A database trigger would also break the flush in a project's tests."""

    objects: ClassVar[AppendOnlyManager[Self]] = AppendOnlyManager()

    class Meta:
        abstract = True

    def save(self, **options: Any) -> None:
        if not self._state.adding:
            refuse()
        super().save(**options | {"force_insert": True})

    delete = refuse
