"""What an operator does at a set time: the `[[actions]]` of a scenario."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from gridfleet.common.settings import Choice, Duration, Name, Names, Settings, Unit, setting
from gridfleet.settings.work import Priority, RequestStatus


def dotted(table: object) -> dict[str, Any]:
    """TOML reads `a.b = 1` as a table in a table, and `"a.b" = 1` as one key. Both mean a.b."""
    if not isinstance(table, Mapping) or not table:
        raise ValueError('expected a table such as { "retry.transfer.cooloff" = "30m" }')
    flat: dict[str, Any] = {}
    for written, value in table.items():
        key = str(written).strip().lower().replace("-", "_")
        if isinstance(value, Mapping):
            flat |= {f"{key}.{rest}": inner for rest, inner in dotted(value).items()}
        elif isinstance(value, list | tuple):
            flat[key] = [dotted(each) if isinstance(each, Mapping) else each for each in value]
        else:
            flat[key] = value
    return flat


NewValues = Annotated[dict[str, Any], BeforeValidator(dotted), Unit("table")]


class Command(Choice):
    KILL = "kill"
    RESET = "reset"
    SUBMIT = "submit"
    RESUBMIT = "resubmit"


class Action(Settings):
    """Something that an operator does at a set time. The operator daemon carries it out."""

    name: Name | None = setting(None, "Names it in `extends` and in `--set`.")
    at: Duration = setting("0s", "When.")
    request: Name | None = setting(None, "The request to change.")
    status: RequestStatus | None = setting(None, "Its new status.")
    priority: Priority | None = setting(None, "Its new priority.")
    team: Name | None = setting(None, 'Its new team, with `status = "assigned"`.')
    site_whitelist: Names | None = setting(
        None, "The new whitelist of a request, or of resubmitted nodes."
    )
    site_blacklist: Names | None = setting(
        None, "The new blacklist of a request, or sites that resubmitted nodes lose."
    )
    task: Name | None = setting(None, "The CRAB task to kill or resubmit.")
    job: Name | None = setting(None, "The job to kill, reset or submit.")
    command: Command | None = setting(None, "What to do with the task or job.")
    set: NewValues | None = setting(
        None, "[Settings to change](retries.md#change-a-setting-in-mid-run), by key."
    )

    @property
    def edits(self) -> dict[str, Any]:
        keys = ("priority", "team", "site_whitelist", "site_blacklist")
        return {key: value for key, value in self if key in keys and value is not None}
