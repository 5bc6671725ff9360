"""Putting the database back after a test that has committed.

Django's own flush runs every post_migrate handler again, which takes longer than most of our tests.
"""

from django.contrib.contenttypes.models import ContentType
from django.db import connection, transaction


class Snapshot:
    """The rows that `migrate` has made."""

    def __init__(self):
        self.rows = {}
        with connection.cursor() as cursor:
            for table in connection.introspection.django_table_names(only_existing=True, include_views=False):
                cursor.execute(f'SELECT * FROM "{table}"')
                self.rows[table] = cursor.fetchall()

    def restore(self):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SELECT " + ", ".join(f'EXISTS (SELECT 1 FROM "{table}")' for table in self.rows))
            for (table, rows), has_rows in zip(self.rows.items(), cursor.fetchone(), strict=True):
                if not (rows or has_rows):
                    continue
                cursor.execute(f'SELECT * FROM "{table}" LIMIT {len(rows) + 1}')
                if cursor.fetchall() != rows:
                    cursor.execute(f'DELETE FROM "{table}"')
                    if rows:
                        cursor.executemany(f'INSERT INTO "{table}" VALUES ({", ".join(["%s"] * len(rows[0]))})', rows)
        ContentType.objects.clear_cache()
