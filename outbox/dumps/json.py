"""Django's JSON serializer, which cuts times to milliseconds, except that those of Waybill's rows stay whole."""

from datetime import datetime
from typing import Any

from django.core.serializers import json, python
from django.core.serializers.json import Deserializer as Deserializer
from django.db.models import Model

from outbox import loading


class WholeTimes(python.Serializer):
    def get_dump_object(self, obj: Model) -> dict[str, Any]:
        dumped: dict[str, Any] = super().get_dump_object(obj)
        if isinstance(obj._meta.app_config, loading.App):
            fields = dumped["fields"]
            fields.update({name: value.isoformat() for name, value in fields.items() if isinstance(value, datetime)})
        return dumped


class Serializer(json.Serializer, WholeTimes):
    pass
