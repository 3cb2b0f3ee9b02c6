"""What a log showed, which an imported scenario carries so that a run can be compared with it."""

from typing import Annotated

from gridfleet.common.settings import Settings, Unit, setting


class MeasuredSettings(Settings):
    """What an [imported](../guides/import.md) log showed. It does not affect the run."""

    figures: Annotated[dict[str, float], Unit("table of metric = number")] = setting(
        {}, "Each is shown beside the run's own value. Times are in seconds."
    )
    settings: Annotated[dict[str, str], Unit("table of text")] | None = setting(
        None, "The imported settings that are not defaults, to compare with a run's own."
    )
