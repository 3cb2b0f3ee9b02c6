"""The card at the top of a run's page: its headline, and its key figures."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gridfleet.analysis import summary_text
from gridfleet.analysis.summary import Summary
from gridfleet.analysis.summary_text import Statement, bounds_on, value_of
from gridfleet.analysis.verdict import End
from gridfleet.common.formatting import number, percent
from gridfleet.web.pages.analyses import RunVersion


def headline(run: RunVersion, summary: Summary | None) -> Statement:
    """The summary may be older than the run. Then only its violations still hold."""
    if summary and summary.violations:
        return summary_text.headline(replace(summary, end=run.end))
    if summary and (End(summary.end), summary.transitions) == (run.end, run.transitions):
        return summary_text.headline(summary)
    return summary_text.unchecked_headline(run.end)


def key_figures(summary: Summary, slots: int) -> Iterator[tuple[str, ...]]:
    """For each: its label, its value, and the lines below it."""
    metrics, shown = summary.metrics, partial(value_of, summary)

    def latency(entity: str) -> tuple[str, ...]:
        p95, median = shown(f"{entity}.latency.p95"), shown(f"{entity}.latency.p50")
        return f"{entity} latency, p95", p95, f"median {median}"

    if metrics["file.count"]:
        lost = shown("file.lost.share"), f"{shown('file.lost')} of {shown('file.count')}"
        if metrics["file.unfinished"]:
            yield "files not arrived", *lost, f"{shown('file.unfinished')} unfinished"
        else:
            yield "files lost", *lost
        yield latency("file")
        peak = f"peak {shown('fts.submissions.peak')} an hour"
        yield "FTS submissions", shown("fts.submissions"), peak
    if unit := next((each for each in ("node", "job") if summary.states[each]), None):
        if total := metrics[f"{unit}.measured"]:
            failed = f"{unit}.unsuccessful.share"
            done = 1 - (metrics[failed] or 0)
            bounds = [1 - each for each in bounds_on(summary, failed)]
            bounds += bounds_on(summary, f"{unit}.DONE.share")
            yield f"{unit}s done", percent(done, bounds), f"{done * total:,.0f} of {total:,.0f}"
        yield latency(unit)
    if used := metrics["job.core_hours"]:
        share = percent((metrics["job.wasted_core_hours"] or 0) / used)
        hours = f"{shown('job.wasted_core_hours')} of {shown('job.core_hours')}"
        yield "core-hours wasted", share, hours
        yield "slots in use", shown("job.slot_use"), f"of {number(slots)}, on average"
