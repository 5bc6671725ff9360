"""Django's JSON serializer cuts times to milliseconds. This one keeps the microseconds in Waybill's rows."""

from datetime import datetime
from typing import Any

from django.core.serializers import json, python
from django.core.serializers.json import Deserializer as Deserializer
from django.db.models import Model

from outbox import loading


class ExactTimes(python.Serializer):
    def get_dump_object(self, obj: Model) -> dict[str, Any]:
        dumped: dict[str, Any] = super().get_dump_object(obj)
        if isinstance(obj._meta.app_config, loading.App):
            fields = dumped["fields"]
            fields.update({name: value.isoformat() for name, value in fields.items() if isinstance(value, datetime)})
        return dumped


class Serializer(json.Serializer, ExactTimes):
    pass
