"""The six services, as one actor sees them."""

from gridfleet.common.session import Session
from gridfleet.daemons.grid.condor import Condor
from gridfleet.daemons.grid.dbs import Dbs
from gridfleet.daemons.grid.diracx import Diracx
from gridfleet.daemons.grid.fts import Fts
from gridfleet.daemons.grid.hpss import Hpss
from gridfleet.daemons.grid.rucio import Rucio
from gridfleet.daemons.world.settings import World

SERVICES = (Rucio, Hpss, Condor, Fts, Dbs, Diracx)


class Grid:
    def __init__(self, session: Session, world: World) -> None:
        self.rucio = Rucio(session, world)
        self.hpss = Hpss(session, world)
        self.condor = Condor(session, world)
        self.fts = Fts(session, world)
        self.dbs = Dbs(session, world)
        self.diracx = Diracx(session, world)
