"""Django's JSON Lines serializer, which here keeps the microseconds in Waybill's rows."""

from django.core.serializers import jsonl
from django.core.serializers.jsonl import Deserializer as Deserializer

from outbox.dumps.json import ExactTimes


class Serializer(jsonl.Serializer, ExactTimes):
    pass
