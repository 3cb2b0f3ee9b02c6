"""What a sweep found, in the sentences that both the terminal and the report show."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse

from gridfleet.analysis.verdict import Tone
from gridfleet.common.formatting import counted, in_points, listed, percent, plural
from gridfleet.scenario.expectations import Metric
from gridfleet.scenario.unused import is_about_idle_fault
from gridfleet.sweep.aggregate import (
    Cell,
    Change,
    RunResult,
    SettingVerdict,
    Sweep,
    show_estimate,
    show_value,
)
from gridfleet.sweep.intervals import Estimate
from gridfleet.sweep.plan import Setting, spell
from gridfleet.sweep.ranking import (
    Lead,
    Ranking,
    SweptPolicy,
    bounds_the_loss,
    flattered_times,
    loss_metric,
    policies,
    rank,
)

FLATTERED = "†"
FLATTERED_MEANS = f"{FLATTERED} marks a time that looks good because it leaves out lost work."

_MOST_NAMED = 8


@dataclass(frozen=True)
class SweepAnswer:
    tone: Tone
    """Good only if a policy meets the expectations under every condition, with no warning."""
    headline: str
    best: Setting | None
    """None until the sweep is complete and sound, or if it compares no policies."""
    findings: list[str]
    warnings: list[str]
    remarks: list[str]
    """About single rows, which are numbered from 1 in the order of the cells."""
    flattered: set[tuple[str, str]]
    """The setting, as `spell` gives it, and the metric of each time that is marked."""

    def mark(self, cell: Cell, metric: str) -> str:
        """What follows the metric's value in a table."""
        return f" {FLATTERED}" if (spell(cell.setting), metric) in self.flattered else ""

    def as_json(self) -> dict[str, object]:
        keys = ("headline", "best", "findings", "warnings", "remarks")
        return {key: getattr(self, key) for key in keys}


def answer(sweep: Sweep) -> SweepAnswer:
    remarks = [*_remarks(sweep, _problems), *_remarks(sweep, _notices)]
    if flattered := flattered_times(sweep):
        remarks.insert(0, FLATTERED_MEANS)
    warnings = []
    if len(sweep.plan.seeds) == 1:
        warnings.append("One seed gives no interval, so any difference may be noise.")
    if undecided := _undecided(sweep):
        return SweepAnswer(*undecided, None, [], warnings, remarks, flattered)

    ranking = rank(sweep)
    first = ranking.best[0]
    notices = (each for cell in sweep.cells for run in cell.runs for each in run.notices)
    warnings += [
        *filter(is_about_idle_fault, dict.fromkeys(notices)),
        *_unjudged_loss(sweep, first),
    ]
    comparison = list(_comparison(sweep, ranking, flattered))
    for cost in ranking.costs:
        is_loss = cost.metric == loss_metric(sweep)
        (warnings if is_loss else comparison).append(_cost(sweep, first, cost))
    if failure := _failure(sweep, first):
        tone, headline = failure
    else:
        tone = Tone.WARN if warnings else Tone.GOOD if first.meets else Tone.IDLE
        headline = _success(sweep, ranking)
    findings = [*comparison, *_equals(ranking), *_expectations(sweep)]
    best = first.setting if len(policies(sweep)) > 1 else None
    return SweepAnswer(tone, headline, best, findings, warnings, remarks, flattered)


def _undecided(sweep: Sweep) -> tuple[Tone, str] | None:
    verdicts = {cell.verdict for cell in sweep.cells}
    if SettingVerdict.CRASHED in verdicts:
        return Tone.BAD, "A run crashed"
    if SettingVerdict.VIOLATES in verdicts:
        return Tone.BAD, "A run broke an invariant"
    if not sweep.finished:
        total = len(sweep.cells) * len(sweep.plan.seeds)
        done = total - len(sweep.outstanding)
        return Tone.WARN, f"The sweep is not finished: {done:,} of {counted(total, 'run')}"
    return None


def _failure(sweep: Sweep, best: SweptPolicy) -> tuple[Tone, str] | None:
    verdicts = {cell.verdict for cell in sweep.cells}
    if best.meets:
        return None
    if SettingVerdict.MEETS in verdicts:
        return Tone.BAD, f"No policy meets the expectations for every {listed(sweep.plan.by)}"
    if SettingVerdict.MISSES in verdicts:
        return Tone.BAD, "No setting meets the expectations on every seed"
    if any(cell.verdict is SettingVerdict.UNFINISHED for cell in best.cells):
        return Tone.WARN, "Runs left work unfinished"
    return None


def _success(sweep: Sweep, ranking: Ranking) -> str:
    best, lead, _ = ranking
    name = spell(best[0].setting)
    if len(best) > 1:
        name += f" (tied with {len(best) - 1:,} more)"
    if len(best) == len(policies(sweep)):
        if len(best) > 1:
            return "No setting is better than another in the metrics shown"
        return "The expectations are met on every seed" if best[0].meets else "Every run finished"
    if len(sweep.plan.seeds) == 1:
        return f"Best on this one seed: {name}"
    if lead and lead.by.change is Change.UNKNOWN:
        return f"No clear best: {name} leads, but too few seeds have a {lead.metric}"
    if lead and not lead.is_clear:
        return f"No clear best: {name} leads, but within noise"
    return f"Best: {name}"


def _equals(ranking: Ranking) -> Iterator[str]:
    first, *others = ranking.best
    if others and ranking.lead:
        changes = (
            spell({k: v for k, v in e.setting.items() if v != first.setting[k]}) for e in others
        )
        yield f"It does exactly as well with {listed(changes, _MOST_NAMED, 'or')}."


def _cost(sweep: Sweep, best: SweptPolicy, cost: Lead) -> str:
    ours, theirs = (
        show_value(cost.metric, each.mean(cost.metric), sweep.expectations)
        for each in (best, cost.over)
    )
    other = spell(cost.over.setting)
    return (
        f"{spell(best.setting)} is worse in {cost.metric}: {ours}, against {theirs} with {other}."
    )


def _comparison(sweep: Sweep, ranking: Ranking, flattered: set[tuple[str, str]]) -> Iterator[str]:
    if not (lead := ranking.lead):
        return
    first, metric, by = ranking.best[0], lead.metric, sweep.plan.by

    def shown(policy: SweptPolicy) -> str:
        marked = any((spell(cell.setting), metric) in flattered for cell in policy.cells)
        value = show_value(metric, policy.mean(metric), sweep.expectations)
        return f"{value} {FLATTERED}" if marked else value

    ours, theirs = shown(first), shown(lead.over)
    averaged = f", averaged over {listed(by)}," if by else ""
    yield (
        f"{metric}{averaged} is {ours} with {spell(first.setting)}, "
        f"and {theirs} with the next best, {spell(lead.over.setting)}."
    )
    if lead.by.change is not Change.UNKNOWN:
        yield _certainty(lead)


def _certainty(lead: Lead) -> str:
    assert lead.by.mean is not None and lead.by.low is not None and lead.by.high is not None
    size, margin = abs(lead.by.mean), (lead.by.high - lead.by.low) / 2
    found = Estimate(lead.by.seeds, size, size - margin, size + margin)
    interval = (
        f"The difference is {in_points(show_estimate(lead.metric, found))} "
        f"(95% interval over {counted(found.seeds, 'seed')})"
    )
    if lead.is_clear:
        return f"{interval}, which is more than noise."
    return f"{interval}, which is within noise; more --seeds may tell them apart."


def _expectations(sweep: Sweep) -> Iterator[str]:
    cells, by = sweep.cells, sweep.plan.by
    good = [row for row, cell in enumerate(cells, 1) if cell.verdict is SettingVerdict.MEETS]
    if not sweep.expectations:
        yield "The scenario has no `expect`, so no setting is marked as good."
    elif good and len(cells) > 1:
        verb = "meet" if 1 < len(good) < len(cells) else "meets"
        yield f"{_rows(good, len(cells))} {verb} the expectations on every seed."
    if by and (robust := [each for each in policies(sweep) if each.meets and each.setting]):
        yield f"For every {listed(by)}: {_names(robust)}"


def _unjudged_loss(sweep: Sweep, best: SweptPolicy) -> Iterator[str]:
    """Expectations on other things, or none, let a policy pass that loses work."""
    if not (loss := loss_metric(sweep)) or bounds_the_loss(sweep):
        return
    passing = [cell for cell in sweep.cells if cell.verdict is SettingVerdict.MEETS]
    if lost := max(cell.metrics[loss].mean or 0 for cell in passing or best.cells):
        who = "A setting that meets the expectations" if passing else "Even the best setting"
        yield (
            f"{who if len(sweep.cells) > 1 else 'It'} loses as much as {percent(lost)} of its "
            f"{plural(Metric.parse(loss).entity)}. To judge by those, put {loss} in `expect`."
        )


def _names(some: Sequence[SweptPolicy]) -> str:
    return listed((spell(each.setting) for each in some), _MOST_NAMED, "or")


def _remarks(sweep: Sweep, about: Callable[[RunResult], Iterable[str]]) -> Iterator[str]:
    """Each distinct remark about a run, with the rows that it applies to."""
    rows: dict[str, dict[int, int]] = defaultdict(dict)
    for number, cell in enumerate(sweep.cells, 1):
        seeds = Counter(remark for run in cell.runs for remark in dict.fromkeys(about(run)))
        for remark, count in seeds.items():
            rows[remark][number] = count
    for remark, counts in rows.items():
        runs = {number: len(sweep.cells[number - 1].runs) for number in counts}
        if counts == runs:
            yield f"{_rows(list(counts), len(sweep.cells))}: {remark}"
            continue
        alike = defaultdict(list)
        for row, count in counts.items():
            alike[f"{count} of {counted(runs[row], 'seed')}"].append(row)
        where = "; ".join(f"{_rows(group)} ({share})" for share, group in alike.items())
        yield f"{where.capitalize()}: {remark}"


def _notices(run: RunResult) -> Iterable[str]:
    return filterfalse(is_about_idle_fault, run.notices)


def _problems(run: RunResult) -> Iterator[str]:
    if run.error:
        yield f"crashed with {run.error}"
    for invariant in run.violations:
        yield f"broke the invariant {invariant}; such runs are left out of the means"
    yield from (f"missed {text}" for text, met in run.expectations.items() if not met)
    if run.unfinished:
        yield f"left work {'stuck' if run.end == 'stuck' else 'at the time limit'}"


def _rows(where: Sequence[object], total: int = 0) -> str:
    if 1 < total == len(where):
        return "Every row"
    return f"{plural('Row', len(where))} {', '.join(map(str, where))}"
