from django.contrib import admin

from tests.host.models import Invoice

admin.site.register(Invoice, fields=["scan"])
