"""What a fleet daemon is given."""

from typing import Any, ClassVar, Generic, TypeVar, get_args

from pydantic import ConfigDict

from gridfleet.common.loop import Member
from gridfleet.common.session import Session
from gridfleet.common.settings import Duration, Settings, setting
from gridfleet.daemons.grid.services import Grid
from gridfleet.daemons.world.settings import World


def every(default: str) -> Any:
    """Declare a daemon's interval."""
    return setting(default, 'It cycles at multiples of this; `"0s"` is at once.')


class DaemonSettings(Settings):
    # A plugin's own keys are kept as text, to be read without it. The loader refuses any others.
    model_config = ConfigDict(extra="allow")

    interval: Duration = every("1m")
    enabled: bool = setting(True, "A disabled daemon is not started.")


S = TypeVar("S", bound=Settings)


class Daemon(Member, Generic[S]):
    """Subclass `Daemon[ItsSettings]`, and give `name`, `listens` and `cycle`."""

    settings_type: ClassVar[type[Settings]] = Settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in get_args(base):
                if not isinstance(argument, TypeVar):
                    cls.settings_type = argument

    def __init__(self, session: Session, world: World, settings: S) -> None:
        self.session = session
        self.world = world
        self.settings = settings
        self.grid = Grid(session, world)
