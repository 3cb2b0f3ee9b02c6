"""Runs one case in memory, checks it, and shrinks it if it fails."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import NamedTuple

from gridfleet.analysis import history
from gridfleet.analysis.failures import set_aside_errors
from gridfleet.analysis.history import Transition
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.verdict import End, verdict
from gridfleet.analysis.why import diagnose
from gridfleet.chaos.cases import PLANNED_CRASH, Case
from gridfleet.chaos.crash_points import Moment, Point, PointRecorder
from gridfleet.chaos.random_scenarios import CaseRng
from gridfleet.common.errors import BadInput, place_of
from gridfleet.common.store import schema
from gridfleet.common.units import HORIZON, MINUTE, SECOND, spell_duration
from gridfleet.run import database
from gridfleet.run.soak import Soak
from gridfleet.settings.faults import FaultKind

NEVER_RESTS, SET_ASIDE = "never-rests", "set-aside"
RESUMED, ROW_ORDER = "resume-differs", "row-order-differs"

_STOPS = 4

_BUSY_UNTIL = """
    SELECT time FROM move WHERE id > (SELECT max(id) * 9 / 10 FROM move) ORDER BY id LIMIT 1
"""


class RunFailure(NamedTuple):
    kind: str
    """An invariant, the type of an exception, or one of the four kinds above."""
    message: str


@dataclass(frozen=True)
class CaseOutcome:
    failures: list[RunFailure]
    moves: set[tuple[int, int]]
    reached: set[Point]
    crashed: set[Point]
    """For a case with a planned crash, only by that."""
    moments: dict[Point, Moment]
    """For each point, one at which a crash would interrupt real work."""
    busy_until: int
    """When nine tenths of its transitions had been made."""
    ended: int


class CaseResult(NamedTuple):
    outcome: CaseOutcome
    shrunk: tuple[Case, RunFailure] | None


def run_case(case: Case) -> CaseOutcome:
    return asyncio.run(attempt(case))


def run_and_shrink(case: Case) -> CaseResult:
    outcome = run_case(case)
    shrunk = asyncio.run(shrink(case, outcome.failures[0])) if outcome.failures else None
    return CaseResult(outcome, shrunk)


async def attempt(case: Case) -> CaseOutcome:
    loaded = case.load()
    recorder = PointRecorder(loaded.scenario.daemon_names)

    async def note(daemon: str, point: str) -> None:
        recorder.note(Point(daemon, point), soak.clock)

    with closing(schema.connect(None)) as db:
        run_db, moments = RunDatabase(db, None, case.inputs.plugins), {}
        try:
            await database.fill(db, loaded)
            soak = Soak(run_db, hook=note, fail_fast=case.fail_fast)
            await soak.run()
            failures = _failures(run_db)
            if not failures and not case.crash:
                failures = await _repeat(case, run_db)
            moments = dict(recorder.moments(soak.clock))
        except BadInput:
            raise
        except Exception as error:
            failures = [RunFailure(type(error).__name__, f"{error} ({place_of(error)})")]
        rng = CaseRng(f"moments {case.seed}")
        moves = db.execute("SELECT DISTINCT source, target FROM move WHERE source IS NOT NULL")
        crashes = {fault.name for fault in loaded.scenario.faults_of(FaultKind.CRASH)}
        return CaseOutcome(
            failures=failures,
            moves={(source, target) for source, target in moves},
            reached=recorder.reached,
            crashed=_struck(db, {PLANNED_CRASH} if case.crash else crashes),
            moments={
                point: rng.choice([each for each in found if each.adjacent] or found)
                for point, found in moments.items()
            },
            busy_until=max((time for (time,) in db.execute(_BUSY_UNTIL)), default=0),
            ended=run_db.clock_state.now(),
        )


async def shrink(case: Case, failure: RunFailure) -> tuple[Case, RunFailure]:
    """Drop faults until the failure needs each one that is left."""
    dropped = True
    while dropped:
        dropped = False
        for fault in case.faults:
            smaller = case.with_faults([each for each in case.faults if each is not fault])
            outcome = await attempt(smaller)
            if same := [each for each in outcome.failures if each.kind == failure.kind]:
                case, failure, dropped = smaller, same[0], True
    return case, failure


def _failures(run_db: RunDatabase) -> list[RunFailure]:
    db, (end, _, violations, _) = run_db.db, verdict(run_db)
    failures = [RunFailure(SET_ASIDE, f"a {of}: {error}") for of, error in set_aside_errors(db)]
    for violation in violations:
        about = "".join(f"{each['entity']} {each['id']}: " for each in violation["entities"][:1])
        failures.append(RunFailure(violation["invariant"], about + violation["message"]))
    if end is End.LIMIT:
        left = "; ".join(group.cause.reason for group in diagnose(run_db).groups)
        failures.append(RunFailure(NEVER_RESTS, f"at its time limit work is left: {left}"))
    return failures


async def _repeat(case: Case, first: RunDatabase) -> list[RunFailure]:
    """Run it again, stopped and resumed, on a SQLite that gives unordered rows in reverse."""
    stops = _draw_stops(CaseRng(f"stops {case.seed}"), first)
    if not await _difference(case, first, stops, reverse=True):
        return []
    if difference := await _difference(case, first, [], reverse=True):
        return [RunFailure(ROW_ORDER, f"under PRAGMA reverse_unordered_selects, {difference}")]
    times = ", ".join(spell_duration(stop.time) for stop in stops)
    difference = await _difference(case, first, stops, reverse=False)
    return [RunFailure(RESUMED, f"stopped at {times} and resumed, {difference}")]


class _Stop(NamedTuple):
    time: int
    points: int | None
    """So many points after that time, as by Ctrl-C or a kill. None is at it, as by `--until`."""


def _draw_stops(rng: CaseRng, run: RunDatabase) -> list[_Stop]:
    """At or just after the instants in which something moved, or a fault struck a daemon."""
    moves = [time for (time,) in run.db.execute("SELECT DISTINCT time FROM move ORDER BY 1")]
    strikes = [time for (time,) in run.db.execute("SELECT DISTINCT at FROM strike ORDER BY 1")]
    times = {
        rng.choice(instants) + rng.one(0, 0, rng.randrange(10 * MINUTE))
        for instants in (moves, strikes)
        if instants
        for _ in range(_STOPS)
    }
    return [_Stop(time, rng.one(None, rng.randrange(20))) for time in sorted(times)]


async def _difference(case: Case, first: RunDatabase, stops: list[_Stop], *, reverse: bool) -> str:
    with closing(schema.connect(None)) as db:
        db.execute(f"PRAGMA reverse_unordered_selects = {reverse}")
        await database.fill(db, case.load())
        for stop in (*stops, _Stop(first.scenario.until or HORIZON, None)):
            await _soak_until(RunDatabase(db, None, case.inputs.plugins), stop)
        db.execute("PRAGMA reverse_unordered_selects = OFF")
        pairs = zip_longest(history.transitions(first.db), history.transitions(db))
        for number, (was, now) in enumerate(pairs, start=1):
            if was != now:
                return f"transition {number} is {_spell(now)}, and not {_spell(was)}"
        was_over, now_over = first.clock_state.now(), RunDatabase(db, None).clock_state.now()
        if was_over != now_over:
            return f"it ends at {spell_duration(now_over)}, and not {spell_duration(was_over)}"
    return ""


def _spell(row: Transition | None) -> str:
    if row is None:
        return "missing"
    return f"{row.entity} {row.id} to {row.to_state} at {spell_duration(round(row.time * SECOND))}"


async def _soak_until(run_db: RunDatabase, stop: _Stop) -> None:
    passed = count()

    async def interrupt(*_: str) -> None:
        if soak.clock.now >= stop.time and next(passed) == stop.points:
            soak.stop()

    soak = Soak(run_db, until=stop.time if stop.points is None else None, hook=interrupt)
    await soak.run()


def _struck(db: sqlite3.Connection, faults: set[str]) -> set[Point]:
    strikes = db.execute("SELECT DISTINCT fault, daemon, point FROM strike")
    return {Point(daemon, point) for fault, daemon, point in strikes if fault in faults}
