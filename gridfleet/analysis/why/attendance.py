"""Which daemons are not at work, and until when."""

from collections.abc import Iterator
from typing import NamedTuple

from gridfleet.analysis import health
from gridfleet.analysis.why.answers import Cause, Verdict
from gridfleet.analysis.why.scene import Scene
from gridfleet.common.clock import Mode
from gridfleet.common.units import NEVER, show_duration
from gridfleet.daemons.world.faults import Fault, FaultKind, Outages

_LAST_STRIKES = (
    "SELECT fault, point, max(at), until FROM strike WHERE daemon = :name GROUP BY fault"
)


class Absence(NamedTuple):
    cause: Cause
    back: int


def absences(scene: Scene) -> dict[str, Absence]:
    beating = {name for name, member in health.members(scene.db).items() if member.beating}
    found = {
        name: _not_running(scene, name, name in beating) or _struck(scene, name)
        for name in scene.scenario.daemon_names
    }
    return {name: absence for name, absence in found.items() if absence}


def _not_running(scene: Scene, name: str, beating: bool) -> Absence | None:
    def gone(code: str, how: str, remedy: str, *settings: str) -> Absence:
        cause = Cause(Verdict.ORPHANED, code, f"{name} {how}", name, remedy, settings)
        return Absence(cause, NEVER)

    dial, start = scene.dial, f"start it: gridfleet daemon {name} --db {scene.record.path}"
    live = dial.running and dial.mode != Mode.SOAK
    if live and beating:
        return None
    if not scene.scenario.settings_of(name).enabled:
        return gone("disabled", "is disabled", "enable it", f"daemons.{name}.enabled=true")
    if name in scene.record.left_out:
        again = start if live else f"resume the run, and leave --without {name} out"
        return gone("left-out", "was left out of the run", again)
    if live and not _struck(scene, name):
        remedy = "see what the log of `up` says of it" if dial.mode == Mode.UP else start
        return gone("no-heartbeat", "sends no heartbeat", remedy)
    return None


def _struck(scene: Scene, name: str) -> Absence | None:
    own = [fault for fault in scene.scenario.faults if fault.aims_at(name)]
    if any(f.kind is FaultKind.DUPLICATE and f.at <= scene.now < f.end for f in own):
        return None  # its twin is not down with it
    found = [*_down(scene, name, own), *_interrupted(scene, name, own), *_unanswered(scene, name)]
    return max(found, key=lambda absence: absence.back, default=None)


def _down(scene: Scene, name: str, own: list[Fault]) -> Iterator[Absence]:
    spells = [fault for fault in own if fault.kind is FaultKind.DOWN]
    if (back := Outages(spells, all_hang=True).finish(scene.now, 0)) > scene.now:
        last = next(fault for fault in spells if fault.end == back)
        lasts = "for good" if back >= NEVER else f"until {show_duration(back)}"
        reason = f"{name} is down {lasts} (fault {last.name})"
        yield Absence(Cause(Verdict.ORPHANED, "down", reason, name, *_ending(last)), back)


def _interrupted(scene: Scene, name: str, own: list[Fault]) -> Iterator[Absence]:
    faults = {fault.name: fault for fault in own}
    for which, point, at, restart in scene.tuples(_LAST_STRIKES, name=name):
        if not (fault := faults.get(which)):
            continue
        where = f"at its step {point!r} (fault {which})"
        if fault.kind is FaultKind.CRASH and fault.rate == 1 and scene.now < fault.end:
            reason = f"{name} crashes each time {where}"
            cause = Cause(Verdict.LOOPING, "crash-loop", reason, name, *_ending(fault))
            yield Absence(cause, max(restart or 0, at + 1))
        elif fault.kind is FaultKind.CRASH and scene.now < (restart or 0):
            reason = f"{name} crashed {where}, and restarts at {show_duration(restart)}"
            yield Absence(Cause(Verdict.ORPHANED, "crashed", reason, name), restart)
        elif fault.kind is FaultKind.PAUSE and scene.now < (back := at + fault.hold_up):
            reason = f"{name} is paused {where} until {show_duration(back)}"
            yield Absence(Cause(Verdict.ORPHANED, "paused", reason, name), back)


def _unanswered(scene: Scene, name: str) -> Iterator[Absence]:
    """A daemon whose call gets no reply drops its cycle, and begins it again."""
    struck = {which: at for which, _, at, _ in scene.tuples(_LAST_STRIKES, name=name)}
    for fault in scene.scenario.faults_of(FaultKind.LOST_REPLY):
        if fault.rate == 1 and fault.name in struck and scene.now < fault.end:
            reason = (
                f"{name} repeats a call whose every reply is lost until "
                f"{show_duration(fault.end)} (fault {fault.name})"
            )
            cause = Cause(Verdict.LOOPING, "lost-replies", reason, name)
            yield Absence(cause, struck[fault.name] + 1)


def _ending(fault: Fault) -> tuple[str | None, tuple[str, ...]]:
    if fault.end < NEVER:
        return None, ()
    return "give the fault an end", (f"faults.{fault.name}.duration=1h",)
