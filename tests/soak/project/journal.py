"""The application's own table of what it has asked for. A note commits or rolls back with the asking."""

import json

from django.db import connection


def create():
    serial = "serial" if connection.vendor == "postgresql" else "integer"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE TABLE journal (id {serial} PRIMARY KEY, topic text, facts text)")
        cursor.execute("CREATE INDEX journal_topic ON journal (topic, id)")


def note(topic, /, **facts):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO journal (topic, facts) VALUES (%s, %s)", [topic, json.dumps(facts)])


def read(topic):
    with connection.cursor() as cursor:
        cursor.execute("SELECT facts FROM journal WHERE topic = %s ORDER BY id", [topic])
        return json.loads(f"[{','.join(facts for (facts,) in cursor.fetchall())}]")
