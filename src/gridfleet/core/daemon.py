"""What a fleet daemon is given."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar, get_args

from pydantic import ConfigDict

from gridfleet.common.loop import Component
from gridfleet.common.session import Session
from gridfleet.common.settings import Duration, Settings, setting
from gridfleet.common.states import State
from gridfleet.services.grid import SERVICES, Grid
from gridfleet.services.service import REPLY
from gridfleet.settings.shared import SharedSettings

_SERVICES = {service.name for service in SERVICES}


def every(default: str) -> Any:
    """Declare a daemon's interval."""
    return setting(default, 'It cycles at multiples of this; `"0s"` is at once.')


class DaemonSettings(Settings):
    # A plugin's own keys are kept as text, to be read without it. The loader refuses any others.
    model_config = ConfigDict(extra="allow")

    interval: Duration = every("1m")
    enabled: bool = setting(True, "A disabled daemon is not started.")


S = TypeVar("S", bound=Settings)


class Daemon(Component, Generic[S]):
    """Subclass `Daemon[ItsSettings]`, and give `name`, `listens` and `cycle`."""

    settings_type: ClassVar[type[Settings]] = Settings
    owns: ClassVar[Mapping[State, str]] = {}
    """The live states out of which it moves rows in the ordinary course. Each comes with the words
    that complete "it has yet to ...", which `why` says unless it knows more."""
    steps: ClassVar[tuple[str, ...] | None] = None
    """Its transactions, and its calls as `service.call`. A plugin need not declare them."""
    unsafe_steps: ClassVar[tuple[str, ...]] = ()
    """Those that it takes only with a setting that brings a known bug back."""

    @classmethod
    def points(cls) -> tuple[str, ...]:
        """Where a fault can strike it: before each of its steps, and after each call."""
        points: list[str] = []
        for step in cls.steps or ():
            points += [step, step + REPLY] if step.partition(".")[0] in _SERVICES else [step]
        return tuple(points)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in get_args(base):
                if not isinstance(argument, TypeVar):
                    cls.settings_type = argument

    def __init__(self, session: Session, scenario: SharedSettings, settings: S) -> None:
        self.session = session
        self.scenario = scenario
        self.settings = settings
        self.grid = Grid(session, scenario)
