from capabilities import api
from tests.capabilities.helpers import enable
from tests.contract.cases import Case


class _Registry(Case):
    remote_name = "registry"

    def __init__(self, fixture):
        self.server = fixture("listener")


class Projections(_Registry):
    kind = "projections"

    def owe(self):
        enable()

    def is_done(self):
        return self.row().state == "applied"


class DriftChecks(_Registry):
    kind = "drift_checks"

    def owe(self):
        api.check_drift(actor="ada")

    def is_done(self):
        return self.row().checked_at is not None
