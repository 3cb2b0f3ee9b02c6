"""A whole scenario: the world, the work, each daemon's settings, and what is expected."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, create_model

from gridfleet.common.settings import Choice, Settings, Unit, setting
from gridfleet.daemons.base import DaemonSettings
from gridfleet.daemons.model.actions import Action
from gridfleet.daemons.model.plans import Plan
from gridfleet.daemons.model.work import JobSpec, RequestSpec, TaskSpec, TransferSpec
from gridfleet.daemons.registry import DAEMONS
from gridfleet.daemons.world.datasets import Campaign, Dataset
from gridfleet.daemons.world.settings import World

_TABLES: dict[str, Any] = {
    name: (daemon.settings_type, setting({}, daemon.__doc__ or ""))
    for name, daemon in DAEMONS.items()
}
if TYPE_CHECKING:
    DaemonTables = Settings
else:
    DaemonTables = create_model("DaemonTables", __base__=Settings, **_TABLES)

Expectations = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Unit("list of text"),
]


class Unfinished(Choice):
    ERROR = "error"
    OK = "ok"


class Scenario(World):
    description: str = setting("", "What the scenario is for.")
    expect: Expectations = setting([], "Comparisons of metrics. One that fails gives exit 3.")
    unfinished: Unfinished = setting("error", "Whether work that is left over gives exit 4.")
    datasets: tuple[Dataset, ...] = setting([], "")
    campaigns: tuple[Campaign, ...] = setting([], "")
    requests: tuple[RequestSpec, ...] = setting([], "")
    tasks: tuple[TaskSpec, ...] = setting([], "")
    jobs: tuple[JobSpec, ...] = setting([], "")
    transfers: tuple[TransferSpec, ...] = setting([], "")
    actions: tuple[Action, ...] = setting([], "")
    daemons: DaemonTables = setting({}, "")

    def settings_of(self, daemon: str) -> DaemonSettings:
        settings: DaemonSettings = getattr(self.daemons, daemon)
        return settings

    def plan(self, request: RequestSpec) -> Plan:
        fractions = {campaign.name: campaign.partial_copy for campaign in self.campaigns}
        return Plan(
            spec=request,
            dataset=next((d for d in self.datasets if d.name == request.input_dataset), None),
            partial_copy=fractions.get(request.campaign or "", 1),
        )
