"""DiracX's bodies, under its own names."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_pascal

from gridfleet.core.diracx_api import STATUSES

MAX_JOBS = 10_000
MAX_REPORTS = 1000
"""For one job, in one request."""
MAX_TERMS = 100
"""Columns, conditions or sort keys in one search."""
MAX_VALUES = 100_000

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

Integer = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Text = Annotated[str, Field(max_length=10_000)]
if TYPE_CHECKING:
    Status = str
else:
    Status = Literal[STATUSES]


def microseconds(time: datetime) -> int:
    return (time - EPOCH) // _MICROSECOND


def spelled(time: int | None) -> str | None:
    """Microseconds since 1970, in a form of fixed width, which sorts as it reads."""
    if time is None:
        return None
    return (EPOCH + time * _MICROSECOND).isoformat(timespec="microseconds").replace("+00:00", "Z")


class JobStatusUpdate(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal)

    status: Status | None = None
    minor_status: Text | None = None
    application_status: Text | None = None
    source: Text = "Unknown"


class HeartbeatData(BaseModel):
    model_config = ConfigDict(alias_generator=to_pascal, extra="forbid", allow_inf_nan=False)

    load_average: float | None = None
    memory_used: float | None = None
    vsize: float | None = None
    available_disk_space: float | None = None
    cpu_consumed: float | None = Field(None, alias="CPUConsumed")
    wall_clock_time: float | None = None
    standard_output: str | None = None


_Reports = Annotated[dict[datetime, JobStatusUpdate], Field(max_length=MAX_REPORTS)]
StatusUpdates = Annotated[dict[Integer, _Reports], Field(max_length=MAX_JOBS)]
Heartbeats = Annotated[dict[Integer, HeartbeatData], Field(max_length=MAX_JOBS)]


class Reschedule(BaseModel):
    job_ids: list[Integer] = Field(max_length=MAX_JOBS)


class ScalarSearchSpec(BaseModel):
    parameter: Text
    operator: Literal["eq", "neq", "gt", "lt", "like", "not like", "regex"]
    value: Text | Integer


class VectorSearchSpec(BaseModel):
    parameter: Text
    operator: Literal["in", "not in"]
    values: list[Text | Integer] = Field(max_length=MAX_VALUES)


SearchSpec = ScalarSearchSpec | VectorSearchSpec


class SortSpec(BaseModel):
    parameter: Text
    direction: Literal["asc", "desc"]


class SearchParams(BaseModel):
    parameters: Annotated[list[Text], Field(max_length=MAX_TERMS)] | None = None
    search: list[SearchSpec] = Field(default=[], max_length=MAX_TERMS)
    sort: list[SortSpec] = Field(default=[], max_length=MAX_TERMS)
    distinct: bool = False


class SummaryParams(BaseModel):
    grouping: list[Text] = Field(max_length=MAX_TERMS)
    search: list[SearchSpec] = Field(default=[], max_length=MAX_TERMS)
