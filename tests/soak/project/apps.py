from django.apps import AppConfig
from django.conf import settings


class SoakConfig(AppConfig):
    name = "tests.soak.project"

    def ready(self):
        from tests.soak.breaks import BREAKS
        from tests.soak.project import clocks, haste, watching
        from tests.soak.work import installed

        clocks.follow_this_machines()
        haste.shorten_waits()
        watching.watch()
        for work in installed():
            work.install()
        if name := settings.SOAK["broken"]:
            BREAKS[name].apply()
