"""A whole scenario: the grid, the work, each daemon's settings, and what is expected."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, create_model

from gridfleet.common.settings import Choice, Settings, Unit, setting
from gridfleet.core.daemon import Daemon, DaemonSettings
from gridfleet.core.plans import RequestPlan
from gridfleet.daemons import DAEMONS
from gridfleet.scenario.plugins import Plugin, curves
from gridfleet.settings.actions import Action
from gridfleet.settings.measured import MeasuredSettings
from gridfleet.settings.shared import SharedSettings
from gridfleet.settings.work import (
    CampaignSpec,
    Dataset,
    JobSpec,
    RequestSpec,
    TaskSpec,
    TransferSpec,
)

S = TypeVar("S", bound=DaemonSettings)


class _AddedTables(Settings):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, DaemonSettings]


_TABLES: dict[str, Any] = {
    name: (daemon.settings_type, setting({}, daemon.__doc__ or ""))
    for name, daemon in DAEMONS.items()
}
if TYPE_CHECKING:
    DaemonTables = Settings
else:
    DaemonTables = create_model("DaemonTables", __base__=_AddedTables, **_TABLES)

Expectations = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Unit("list of text"),
]


class Unfinished(Choice):
    ERROR = "error"
    OK = "ok"


class Scenario(SharedSettings):
    description: str = setting("", "What the scenario is for.")
    expect: Expectations = setting([], "Comparisons of metrics. One that fails gives exit 3.")
    unfinished: Unfinished = setting("error", "Whether work that is left over gives exit 4.")
    datasets: tuple[Dataset, ...] = setting([], "")
    campaigns: tuple[CampaignSpec, ...] = setting([], "")
    requests: tuple[RequestSpec, ...] = setting([], "")
    tasks: tuple[TaskSpec, ...] = setting([], "")
    jobs: tuple[JobSpec, ...] = setting([], "")
    transfers: tuple[TransferSpec, ...] = setting([], "")
    actions: tuple[Action, ...] = setting([], "")
    daemons: DaemonTables = setting({}, "")
    measured: MeasuredSettings = setting({}, "")

    _plugins: tuple[Plugin, ...] = ()
    """Not a key of the scenario: only the command line or the caller supplies code."""
    _defaulted: tuple[tuple[str, str], ...] = ()

    @classmethod
    def written(cls, table: Mapping[str, Any], plugins: tuple[Plugin, ...] = ()) -> Self:
        """From a user's tables. The plugins' code checks their daemons' keys and adds defaults."""
        filled, given = {}, table.get("daemons", {})
        if plugged := [name for plugin in plugins if plugin.code for name in plugin.daemons]:
            typed = scenario_model(plugins).model_validate(table, context=curves(plugins))
            filled = {name: typed.settings_of(name).model_dump(mode="json") for name in plugged}
            table = {**table, "daemons": {**given, **filled}}
        scenario = cls.stored(table, plugins)
        scenario._defaulted = tuple(
            (name, key) for name in filled for key in filled[name] if key not in given.get(name, {})
        )
        return scenario

    @classmethod
    def stored(cls, table: Mapping[str, Any], plugins: tuple[Plugin, ...] = ()) -> Self:
        """From tables that `written` has filled in. No plugin's code is run."""
        scenario = cls.model_validate(table, context=curves(plugins))
        scenario._plugins = plugins
        return scenario

    @property
    def plugins(self) -> tuple[Plugin, ...]:
        return self._plugins

    @property
    def defaulted(self) -> tuple[tuple[str, str], ...]:
        """Each daemon and key that `written` gave a plugin's default, which an edit may change."""
        return self._defaulted

    @property
    def daemon_names(self) -> list[str]:
        """In the order of their turns. Those that plugins add come last."""
        plugged = (name for plugin in self.plugins for name in plugin.daemons)
        return list(dict.fromkeys((*DAEMONS, *plugged)))

    def plugin_of(self, daemon: str) -> Plugin | None:
        """The plugin that adds or replaces this daemon."""
        return next((plugin for plugin in self.plugins if daemon in plugin.daemons), None)

    def settings_of(self, daemon: str) -> DaemonSettings:
        settings: DaemonSettings = getattr(self.daemons, daemon)
        return settings

    def table_of(self, daemon: type[Daemon[S]]) -> S:
        """The settings of a built-in daemon, with their type."""
        return cast(S, self.settings_of(daemon.name))

    def daemon(self, name: str) -> type[Daemon[Any]]:
        plugin = self.plugin_of(name)
        return plugin.daemon(name) if plugin else DAEMONS[name]

    def declared_settings(self, name: str) -> Settings:
        """What a daemon is handed. A plugin's gets the keys that it has declared, as its types."""
        table, own = self.settings_of(name), self.daemon(name).settings_type
        if type(table) is own:
            return table
        written = table.model_dump(mode="json")
        keys = (field.alias or key for key, field in own.model_fields.items())
        return own.model_validate({key: written[key] for key in keys})

    def plan(self, request: RequestSpec) -> RequestPlan:
        fractions = {campaign.name: campaign.partial_copy for campaign in self.campaigns}
        return RequestPlan(
            spec=request,
            dataset=next((d for d in self.datasets if d.name == request.input_dataset), None),
            partial_copy=fractions.get(request.campaign or "", 1),
        )


@cache
def scenario_model(plugins: tuple[Plugin, ...]) -> type[Scenario]:
    """The keys that a scenario may have, given these plugins."""
    tables: dict[str, Any] = {
        name: (_table(name, plugin.daemon(name).settings_type), setting({}, ""))
        for plugin in plugins
        if plugin.code
        for name in plugin.daemons
    }
    if not tables:
        return Scenario
    daemons = create_model("DaemonTables", __base__=DaemonTables, **tables)
    return create_model("Scenario", __base__=Scenario, daemons=(daemons, setting({}, "")))


def _table(name: str, own: type[Settings]) -> type[Settings]:
    """A replacement keeps the original's keys, which presets set and `verify` reads."""
    original = DAEMONS[name].settings_type if name in DAEMONS else DaemonSettings
    if issubclass(original, own):
        return original
    return create_model(own.__name__, __base__=(own, original))
