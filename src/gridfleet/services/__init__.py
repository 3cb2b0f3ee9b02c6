"""The simulated services. Each is a library over its own tables."""

from gridfleet.common.session import Session
from gridfleet.services.condor import Condor
from gridfleet.services.dbs import Dbs
from gridfleet.services.diracx import Diracx
from gridfleet.services.fts import Fts
from gridfleet.services.hpss import Hpss
from gridfleet.services.rucio import Rucio
from gridfleet.settings.shared import SharedSettings

SERVICES = (Rucio, Hpss, Condor, Fts, Dbs, Diracx)


class Grid:
    """The six services, as one daemon or command calls them."""

    def __init__(self, session: Session, scenario: SharedSettings) -> None:
        self.rucio = Rucio(session, scenario)
        self.hpss = Hpss(session, scenario)
        self.condor = Condor(session, scenario)
        self.fts = Fts(session, scenario)
        self.dbs = Dbs(session, scenario)
        self.diracx = Diracx(session, scenario)

    def use(self, scenario: SharedSettings) -> None:
        for service in (self.rucio, self.hpss, self.condor, self.fts, self.dbs, self.diracx):
            service.use(scenario)
