"""One colour for one meaning, on every page and in every plot."""

from gridfleet.analysis.progress import Column
from gridfleet.common.states import State

GREEN, RED, AMBER, BLUE, GREY = "#2f9e6b", "#d6453d", "#eda12f", "#2f6fde", "#98a2b3"
_SKY, _NAVY, _TEAL, VIOLET, _LILAC = "#9cc3f5", "#1e4596", "#35b3c4", "#8467d7", "#c5b6f0"
_MIST, _SLATE, _RUST = "#c9d1dd", "#667085", "#c96f2d"
INK, TRACK = "#18212f", "#edf0f4"

SERIES = (BLUE, AMBER, _TEAL, VIOLET, "#dd5f9b", "#7da83b", _RUST, _NAVY)
"""For things that have no meaning of their own, such as sites."""

COLUMNS = dict(zip(Column, (_MIST, _SKY, BLUE, VIOLET, AMBER, GREEN, RED, _SLATE), strict=True))

_BY_NAME = {
    name: colour
    for colour, names in {
        _MIST: "NEW CREATED UNSUBMITTED AVAILABLE NULL RECEIVED",
        GREY: "QUEUED ASSIGNMENT_APPROVED REQUESTED",
        _LILAC: "STAGING",
        _SKY: "SUBMITTED WAITING ASSIGNED NEGOTIATING READY FOUND",
        _TEAL: "IMPORTING MATCHED STAGED",
        BLUE: "RUNNING RUNNING_OPEN",
        _NAVY: "RUNNING_CLOSED",
        "#5b93ec": "ACQUIRED",
        VIOLET: "EXPORTING TRANSFERRING COMPLETING COMPLETED",
        "#b7e0c9": "CLOSED_OUT",
        "#7cc7a1": "ANNOUNCED",
        AMBER: "RETRY COOLOFF RESCHEDULED MISS FORCE_COMPLETE",
        _RUST: "DEFERRED HELD STALLED UNKNOWN CANCEL_REQUESTED ABORTED",
        RED: "FAILED ERROR NOT_FOUND",
        "#e79a95": "REJECTED",
        "#96322c": "REJECTED_ARCHIVED",
        "#d9b08c": "ABORTED_COMPLETED",
    }.items()
    for name in names.split()
}


def of_state(state: State) -> str:
    return GREEN if state is state.machine.success else _BY_NAME.get(state.name, _SLATE)


def of_series(number: int) -> str:
    return SERIES[number % len(SERIES)]
