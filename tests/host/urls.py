from django.contrib import admin
from django.urls import include, path

import escrow.admin
import outbox.admin

office = admin.AdminSite(name="office")
outbox.admin.register(office)
escrow.admin.register(office)

urlpatterns = [path("office/", office.urls), path("admin/", admin.site.urls), path("outbox/", include("outbox.urls"))]
