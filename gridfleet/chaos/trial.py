"""Runs one case in memory, judges it, and shrinks it if it fails."""

import asyncio
import sqlite3
import traceback
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from gridfleet.analysis import checker
from gridfleet.analysis.finish import finished
from gridfleet.analysis.record import Record
from gridfleet.analysis.summary import End
from gridfleet.analysis.why import diagnose
from gridfleet.chaos.cases import PLANNED_CRASH, Case
from gridfleet.chaos.dice import Dice
from gridfleet.chaos.points import Moment, Point, Survey
from gridfleet.common.errors import BadInput
from gridfleet.common.states import MACHINES
from gridfleet.common.store import schema
from gridfleet.daemons.world.faults import FaultKind
from gridfleet.run import database
from gridfleet.run.soak import Soak

NEVER_RESTS, SET_ASIDE = "never-rests", "set-aside"

_BUSY_UNTIL = """
    SELECT time FROM move WHERE id > (SELECT max(id) * 9 / 10 FROM move) ORDER BY id LIMIT 1
"""


class Failure(NamedTuple):
    kind: str
    """An invariant, the type of an exception, `set-aside` or `never-rests`."""
    message: str


@dataclass(frozen=True)
class Outcome:
    failures: list[Failure]
    moves: set[tuple[int, int]]
    reached: set[Point]
    crashed: set[Point]
    """For a case with a planned crash, only by that."""
    moments: dict[Point, Moment]
    """For each point, one at which a crash would interrupt real work."""
    busy_until: int
    """When nine tenths of its transitions had been made."""
    ended: int


class Verdict(NamedTuple):
    outcome: Outcome
    shrunk: tuple[Case, Failure] | None


def rehearse(case: Case) -> Outcome:
    """For a worker, like `judge`."""
    return asyncio.run(attempt(case))


def judge(case: Case) -> Verdict:
    outcome = rehearse(case)
    shrunk = asyncio.run(shrink(case, outcome.failures[0])) if outcome.failures else None
    return Verdict(outcome, shrunk)


async def attempt(case: Case) -> Outcome:
    loaded = case.load()
    survey = Survey(loaded.scenario.daemon_names)

    async def note(point: str) -> None:
        survey.note(point, soak.clock)

    with closing(schema.connect(None)) as db:
        record, moments = Record(db, None, case.supplies.plugins), {}
        try:
            await database.fill(db, loaded)
            soak = Soak(record, hook=note, fail_fast=case.fail_fast)
            failures = _judge(record, await soak.run())
            moments = dict(survey.moments(soak.clock))
        except BadInput:
            raise
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1].name
            failures = [Failure(type(error).__name__, f"{error} (in {where})")]
        dice = Dice(f"moments {case.seed}")
        moves = db.execute("SELECT DISTINCT source, target FROM move WHERE source IS NOT NULL")
        crashes = {fault.name for fault in loaded.scenario.faults_of(FaultKind.CRASH)}
        return Outcome(
            failures=failures,
            moves={(source, target) for source, target in moves},
            reached=survey.reached,
            crashed=_struck(db, {PLANNED_CRASH} if case.crash else crashes),
            moments={
                point: dice.choice([each for each in found if each.adjacent] or found)
                for point, found in moments.items()
            },
            busy_until=max((time for (time,) in db.execute(_BUSY_UNTIL)), default=0),
            ended=record.dial.now(),
        )


async def shrink(case: Case, failure: Failure) -> tuple[Case, Failure]:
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


def _judge(record: Record, end: End) -> list[Failure]:
    db = record.db
    at_rest = finished(db) or end is End.STUCK
    failures = [
        Failure(SET_ASIDE, f"a {entity}: {error}")
        for entity in MACHINES
        for (error,) in db.execute(f"SELECT error FROM {entity} WHERE error IS NOT NULL LIMIT 1")
    ]
    for violation in checker.verify(record, at_rest=at_rest):
        about = "".join(f"{entity} {id_}: " for entity, id_ in violation.entities[:1])
        failures.append(Failure(violation.invariant, about + violation.message))
    if end is End.LIMIT:
        left = "; ".join(group.cause.reason for group in diagnose(record).groups)
        failures.append(Failure(NEVER_RESTS, f"at its time limit work is left: {left}"))
    return failures


def _struck(db: sqlite3.Connection, faults: set[str]) -> set[Point]:
    strikes = db.execute("SELECT DISTINCT fault, daemon, point FROM strike")
    return {Point(daemon, point) for fault, daemon, point in strikes if fault in faults}
