"""A run's summary in words and tables. The terminal and the pages only lay these out."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from gridfleet.analysis.invariants import invariants
from gridfleet.analysis.summary import PERCENTILES, RETRIED, SPREAD, TIMED, Summary
from gridfleet.analysis.verdict import End, Tone
from gridfleet.common.formatting import counted, listed, number, percent, seconds
from gridfleet.common.states import MACHINES
from gridfleet.scenario.expectations import Expectation, Metric, judges_losses

MOVES_SHOWN = 16
"""How many of the last transitions before a violation are shown."""
_ATTEMPTS_SHOWN = 8
_REASONS_SHOWN = 3


class Statement(NamedTuple):
    tone: Tone
    text: str


_ENDS = {
    End.FINISHED: Statement(Tone.IDLE, "Finished"),
    End.STUCK: Statement(Tone.BAD, "Unfinished: nothing more can happen"),
    End.LIMIT: Statement(Tone.WARN, "Unfinished: cut off by its limit"),
    End.STOPPED: Statement(Tone.WARN, "Unfinished: stopped"),
    End.RUNNING: Statement(Tone.BUSY, "Running"),
}


def headline(summary: Summary) -> Statement:
    """It is good only if all work has ended, as expected, and with no loss that is not judged."""
    end, expected = End(summary.end), summary.expectations
    tone, text = _ENDS[end]
    if summary.finished and not summary.transitions:
        text = "No work yet"
    if broken := dict.fromkeys(each["invariant"] for each in summary.violations):
        return Statement(Tone.BAD, f"Violated {', '.join(broken)}. {text}")
    if end is not End.RUNNING and (missed := sum(not each["ok"] for each in expected)):
        how_many = f"{missed:,} of {counted(len(expected), 'expectation')}"
        if end is End.STOPPED:
            return Statement(tone, f"{text}. It misses {how_many} so far")
        if summary.finished and summary.transitions:
            return Statement(Tone.BAD, f"{text}, and missed {how_many}")
        return Statement(Tone.BAD, f"{text}. It missed {how_many}")
    if not summary.finished or not summary.transitions:
        return Statement(tone, text)
    if summary.why:
        return Statement(Tone.WARN, f"{text}, but some work needs an operator")
    if expected:
        text = f"{text}, as expected"
    if loss := _unjudged_loss(summary):
        return Statement(Tone.WARN, f"{text}, {'but' if expected else 'and'} {loss}")
    return Statement(Tone.GOOD, text)


def _unjudged_loss(summary: Summary) -> str | None:
    """What it lost, unless an expectation is about that."""
    judged = partial(judges_losses, [each["expect"] for each in summary.expectations])
    if lost := summary.metrics["file.lost.share"]:
        return None if judged("file") else f"lost {percent(lost)} of its files"
    failed = [
        counted(n, entity) for entity, n in summary.failed_for_good.items() if not judged(entity)
    ]
    return f"{listed(failed)} did not succeed" if failed else None


def unchecked_headline(end: End) -> Statement:
    """For a page that knows how the run stands before it has the summary."""
    tone, text = _ENDS[end]
    return Statement(tone, f"{text}, not yet checked" if end is End.FINISHED else text)


def invariants_held(checked: Sequence[str], violations: Sequence[dict[str, Any]]) -> Statement:
    if broken := {each["invariant"] for each in violations}:
        held = len(checked) - len(broken)
        return Statement(Tone.BAD, f"{held} of {len(checked)} invariants held")
    return Statement(Tone.GOOD, f"All {len(checked)} invariants held")


def invariants_left_out(checked: Sequence[str]) -> list[str]:
    left_out = (name for name in invariants(at_rest=True) if name not in checked)
    return [f"{name} is not checked before a run has ended." for name in left_out]


class BrokenInvariant(NamedTuple):
    name: str
    extent: str
    examples: list[dict[str, Any]]


def broken_invariants(violations: Sequence[dict[str, Any]]) -> Iterator[BrokenInvariant]:
    for name, group in groupby(violations, itemgetter("invariant")):
        examples = list(group)
        extent = counted(examples[0]["count"], "violation")
        if examples[0]["count"] > len(examples):
            extent += f", of which the first {len(examples)}"
        yield BrokenInvariant(name, extent, examples)


def bounds_on(summary: Summary, name: str) -> list[float]:
    expected = (Expectation.parse(each["expect"]) for each in summary.expectations)
    return [each.bound for each in expected if each.metric == Metric.parse(name)]


def value_of(summary: Summary, name: str) -> str:
    """A metric's value, on its true side of every bound that the scenario expects of it."""
    expect = [each["expect"] for each in summary.expectations]
    return Metric.parse(name).show(summary.metrics[name], expect, rough=False)


def expectations(summary: Summary) -> Iterator[tuple[bool, str, str]]:
    """For each: whether it is met, its text, and the metric's value."""
    for each in summary.expectations:
        value = "nothing to measure"
        if each["value"] is not None:
            value = value_of(summary, Expectation.parse(each["expect"]).name)
            if not summary.finished:
                value += " so far"
        yield each["ok"], each["expect"], value


Rows = Iterator[tuple[str, ...]]


class TextTable(NamedTuple):
    id: str
    title: str
    rows: list[tuple[str, ...]]
    headers: tuple[str, ...] = ("", "")
    numeric: Sequence[int] = ()
    """The indexes of the columns to align right."""


def tables(summary: Summary) -> list[TextTable]:
    """Those that have rows."""
    goals = dict.fromkeys(MACHINES[each].success.label for each in TIMED if summary.states[each])
    found = [
        TextTable("files", "Files", [*_files(summary)]),
        TextTable("outcomes", "Outcomes", [*_outcomes(summary)], ("", "", ""), [1]),
        TextTable(
            "failures", "Failures, by final reason", [*_failures(summary)], ("", "", ""), [1]
        ),
        TextTable(
            "attempts",
            "Attempts",
            [*_attempts(summary)],
            ("", "mean", "max", "how many took each number"),
            [1, 2],
        ),
        TextTable(
            "cooloff", "Cooloff", [*_cooloffs(summary)], ("", "", "waits", *SPREAD), range(2, 6)
        ),
        TextTable(
            "latency",
            f"Latency, from creation to {' or '.join(goals)}",
            [*_latencies(summary)],
            ("", *PERCENTILES, "did not succeed"),
            range(1, 6),
        ),
        TextTable("cost", "Cost", [*_cost(summary)]),
        TextTable(
            "measured",
            f"Measured beside simulated{', in a what-if' if summary.what_if else ''}",
            [*_measured(summary)],
            ("", "measured", "simulated"),
            [1, 2],
        ),
    ]
    return [each for each in found if each.rows]


def _statistics(summary: Summary, name: str, statistics: Sequence[str]) -> str:
    return ", ".join(f"{how} {value_of(summary, f'{name}.{how}')}" for how in statistics)


def _files(summary: Summary) -> Rows:
    metrics = summary.metrics
    if not (owed := metrics["file.count"]):
        return
    lost = f"{metrics['file.lost']:,} of {owed:,} ({value_of(summary, 'file.lost.share')})"
    if unfinished := metrics["file.unfinished"]:
        lost += f", counting {unfinished:,} still unfinished"
    yield "lost", lost
    if metrics["file.latency.max"] is not None:
        yield "latency", _statistics(summary, "file.latency", PERCENTILES)
    copies, most = metrics["fts.submissions"], metrics["fts.submissions.peak"]
    yield "FTS submissions", f"{copies:,}, at most {most:,} in an hour"


def _outcomes(summary: Summary) -> Rows:
    for entity, counts in summary.states.items():
        if counts:
            states = "  ".join(f"{state} {count:,}" for state, count in counts.items())
            yield entity, f"{sum(counts.values()):,}", states


def _failures(summary: Summary) -> Rows:
    for entity, group in groupby(summary.failures, itemgetter("entity")):
        reasons = list(group)
        for place, each in enumerate(reasons[:_REASONS_SHOWN]):
            yield "" if place else entity, f"{each['count']:,}", each["reason"]
        if rest := sum(each["count"] for each in reasons[_REASONS_SHOWN:]):
            yield "", f"{rest:,}", "for rarer reasons, which are in `status --json`"


def _attempts(summary: Summary) -> Rows:
    for entity in RETRIED:
        if counts := list(summary.attempts[entity].items()):
            shown = [f"{attempt}: {count:,}" for attempt, count in counts[:_ATTEMPTS_SHOWN]]
            if rest := sum(count for _, count in counts[_ATTEMPTS_SHOWN:]):
                shown.append(f"more: {rest:,}")
            name = f"{entity}.attempts.mean"
            bounds = [1, *bounds_on(summary, name)]  # a mean of 1 says that none was retried
            yield entity, number(summary.metrics[name], 4, bounds), counts[-1][0], "   ".join(shown)


def _cooloffs(summary: Summary) -> Rows:
    for entity, cooloff in summary.cooloffs.items():
        if count := cooloff["count"]:
            waited = (value_of(summary, f"{entity}.cooloff.{how}") for how in SPREAD)
            yield entity, "waited", f"{count:,}", *waited
            yield "", "configured", "", *map(seconds, cooloff["configured"].values())
    for each in summary.ended_early:
        yield each["entity"], f"ended early by {each['daemon']}", f"{each['count']:,}", "", "", ""


def _latencies(summary: Summary) -> Rows:
    for entity in TIMED:
        if summary.states[entity]:
            times = (value_of(summary, f"{entity}.latency.{how}") for how in PERCENTILES)
            yield entity, *times, value_of(summary, f"{entity}.unsuccessful.share")


def _cost(summary: Summary) -> Rows:
    metrics = summary.metrics
    if used := metrics["job.core_hours"]:
        hours, wasted = (value_of(summary, f"job.{n}") for n in ("core_hours", "wasted_core_hours"))
        share = percent((metrics["job.wasted_core_hours"] or 0) / used)
        yield "core-hours", f"{hours} used, {wasted} wasted ({share})"
    if metrics["job.slot_use"] is not None:
        yield "slots", f"{value_of(summary, 'job.slot_use')} in use, from the first job to the last"
    if metrics["job.wait.max"] is not None:
        yield "wait for a slot", _statistics(summary, "job.wait", ("mean", *PERCENTILES))
    if metrics["input_file.recalls.mean"]:
        mean, most = (value_of(summary, f"input_file.recalls.{how}") for how in ("mean", "max"))
        yield "tape recalls", f"{mean} per file, at most {most}"
    if restarts := metrics["daemon.restarts"]:
        yield "restarts", f"{restarts:,.0f} of daemons that died"


def _measured(summary: Summary) -> Rows:
    expect = [each["expect"] for each in summary.expectations]
    for each in summary.measured:
        metric = Metric.parse(each["metric"])
        yield each["metric"], metric.show(each["measured"]), metric.show(each["simulated"], expect)
