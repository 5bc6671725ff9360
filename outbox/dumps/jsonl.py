"""Django's JSON Lines serializer, with whole times for Waybill's rows."""

from django.core.serializers import jsonl
from django.core.serializers.jsonl import Deserializer as Deserializer

from outbox.dumps.json import WholeTimes


class Serializer(jsonl.Serializer, WholeTimes):
    pass
