"""Which daemons are not at work, and until when."""

from collections.abc import Iterator
from typing import NamedTuple

from gridfleet.analysis import health
from gridfleet.analysis.why.context import WhyContext
from gridfleet.analysis.why.results import Cause, CauseVerdict
from gridfleet.common.clock import Mode
from gridfleet.common.units import NEVER, show_duration
from gridfleet.settings.faults import Fault, FaultKind, Outages

_LAST_STRIKES = (
    "SELECT fault, point, max(at), until FROM strike WHERE daemon = :name GROUP BY fault"
)


class Absence(NamedTuple):
    cause: Cause
    back: int


def absences(context: WhyContext) -> dict[str, Absence]:
    beating = {
        name for name, component in health.components(context.db).items() if component.beating
    }
    found = {
        name: _not_running(context, name, name in beating) or _struck(context, name)
        for name in context.scenario.daemon_names
    }
    return {name: absence for name, absence in found.items() if absence}


def _not_running(context: WhyContext, name: str, beating: bool) -> Absence | None:
    def gone(code: str, how: str, remedy: str, *settings: str) -> Absence:
        cause = Cause(CauseVerdict.ORPHANED, code, f"{name} {how}", name, remedy, settings)
        return Absence(cause, NEVER)

    clock_state, start = (
        context.clock_state,
        f"start it: gridfleet daemon {name} --db {context.run_db.path}",
    )
    live = clock_state.running and clock_state.mode != Mode.SOAK
    if live and beating:
        return None
    if not context.scenario.settings_of(name).enabled:
        return gone("disabled", "is disabled", "enable it", f"daemons.{name}.enabled=true")
    if name in context.run_db.left_out:
        again = start if live else f"resume the run, and leave --without {name} out"
        return gone("left-out", "was left out of the run", again)
    if live and not _struck(context, name):
        remedy = "see what the log of `up` says of it" if clock_state.mode == Mode.UP else start
        return gone("no-heartbeat", "sends no heartbeat", remedy)
    return None


def _struck(context: WhyContext, name: str) -> Absence | None:
    own = [fault for fault in context.scenario.faults if fault.aims_at(name)]
    if any(f.kind is FaultKind.DUPLICATE and f.at <= context.now < f.end for f in own):
        return None  # its twin is not down with it
    found = [
        *_down(context, name, own),
        *_interrupted(context, name, own),
        *_unanswered(context, name),
    ]
    return max(found, key=lambda absence: absence.back, default=None)


def _down(context: WhyContext, name: str, own: list[Fault]) -> Iterator[Absence]:
    spells = [fault for fault in own if fault.kind is FaultKind.DOWN]
    if (back := Outages(spells, all_hang=True).finish(context.now, 0)) > context.now:
        last = next(fault for fault in spells if fault.end == back)
        lasts = "for good" if back >= NEVER else f"until {show_duration(back)}"
        reason = f"{name} is down {lasts} (fault {last.name})"
        yield Absence(Cause(CauseVerdict.ORPHANED, "down", reason, name, *_ending(last)), back)


def _interrupted(context: WhyContext, name: str, own: list[Fault]) -> Iterator[Absence]:
    faults = {fault.name: fault for fault in own}
    for which, point, at, restart in context.tuples(_LAST_STRIKES, name=name):
        if not (fault := faults.get(which)):
            continue
        where = f"at its step {point!r} (fault {which})"
        if fault.kind is FaultKind.CRASH and fault.rate == 1 and context.now < fault.end:
            reason = f"{name} crashes each time {where}"
            cause = Cause(CauseVerdict.LOOPING, "crash-loop", reason, name, *_ending(fault))
            yield Absence(cause, max(restart or 0, at + 1))
        elif fault.kind is FaultKind.CRASH and context.now < (restart or 0):
            reason = f"{name} crashed {where}, and restarts at {show_duration(restart)}"
            yield Absence(Cause(CauseVerdict.ORPHANED, "crashed", reason, name), restart)
        elif fault.kind is FaultKind.PAUSE and context.now < (back := at + fault.hold_up):
            reason = f"{name} is paused {where} until {show_duration(back)}"
            yield Absence(Cause(CauseVerdict.ORPHANED, "paused", reason, name), back)


def _unanswered(context: WhyContext, name: str) -> Iterator[Absence]:
    """A daemon whose call gets no reply drops its cycle, and begins it again."""
    struck = {which: at for which, _, at, _ in context.tuples(_LAST_STRIKES, name=name)}
    for fault in context.scenario.faults_of(FaultKind.LOST_REPLY):
        if fault.rate == 1 and fault.name in struck and context.now < fault.end:
            reason = (
                f"{name} repeats a call whose every reply is lost until "
                f"{show_duration(fault.end)} (fault {fault.name})"
            )
            cause = Cause(CauseVerdict.LOOPING, "lost-replies", reason, name)
            yield Absence(cause, struck[fault.name] + 1)


def _ending(fault: Fault) -> tuple[str | None, tuple[str, ...]]:
    if fault.end < NEVER:
        return None, ()
    return "give the fault an end", (f"faults.{fault.name}.duration=1h",)
