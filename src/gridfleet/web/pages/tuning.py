"""The plots of a tuning. Each point is a policy, on the seeds that all of them met."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gridfleet.analysis.verdict import Tone
from gridfleet.common.formatting import counted, listed, number
from gridfleet.sweep.aggregate import show_value
from gridfleet.tune import wording
from gridfleet.tune.answer import Answer, Trial
from gridfleet.tune.plan import Objective
from gridfleet.tune.ranges import Varied
from gridfleet.web.pages import colours
from gridfleet.web.pages.plots import Figure, figure, plain
from gridfleet.web.pages.sweeps import category_axis, in_order, titled, unit_of

_WIDE = 10
"""An axis whose values differ by more than this factor is logarithmic."""
_OUTLINE = {"color": "white", "width": 1.5}
_STARS = {Tone.GOOD: colours.GREEN, Tone.WARN: colours.VIOLET, Tone.BAD: colours.RED}


class _Group(NamedTuple):
    name: str
    marker: Figure
    trials: list[Trial]


def draw(answer: Answer) -> list[Figure]:
    if not answer.trials:
        return []
    return [*_trade_offs(answer), *(_along(answer, axis) for axis in answer.plan.axes)]


def _trade_offs(answer: Answer) -> Iterator[Figure]:
    """The first objective against each other one, and against each requirement's metric."""
    plan = answer.plan
    first, *others = plan.objectives
    across = {each.metric: each for each in others}
    for wanted in plan.requirements.values():
        across.setdefault(wanted.name, Objective(wanted.name, maximize=">" in wanted.comparison))
    for name in plan.metrics if not across else ():
        across[name] = Objective(name)
    across.pop(first.metric, None)
    return (_trade_off(answer, first, other) for other in across.values())


def _trade_off(answer: Answer, first: Objective, other: Objective) -> Figure:
    x, y = _Axis(answer, other.metric), _Axis(answer, first.metric)
    allowed = [each for each in answer.trials if _is_within(answer, each, but=other.metric)]
    front = _front(allowed, first, other)
    line = {"name": "front", "mode": "lines", "x": x.of(front), "y": y.of(front)}
    traces = [line | {"line": {"color": colours.BLUE, "width": 1.5}, "hoverinfo": "skip"}]
    traces += [_points(answer, g, x.of(g.trials), y.of(g.trials)) for g in _groups(answer)]
    layout = {"height": 340, "showlegend": True, "shapes": x.lines("x", "y") + y.lines("y", "x")}
    layout |= {"xaxis": x.layout, "yaxis": y.layout | {"fixedrange": False}}
    title = f"{first.metric} against {other.metric}"
    return figure(title, traces, layout, x=x.title, y=y.title, note=_note(answer, x, y))


def _along(answer: Answer, axis: Varied) -> Figure:
    """The present policy is a level line where its value is not among those tried."""
    metric, ordered = answer.plan.objectives[0].metric, in_order(axis.values)
    y, along, traces = _Axis(answer, metric), ordered or axis.values, []
    for group in _groups(answer):
        values = [(t.setting or answer.plan.present)[axis.key] for t in group.trials]
        if all(value in along for value in values):
            places = [float(along.index(str(value))) for value in values]
            traces.append(_points(answer, group, places, y.of(group.trials)))
        else:
            style = {"color": colours.AMBER, "width": 1.5, "dash": "dash"}
            level = {"name": group.name, "x": [-0.5, len(along) - 0.5], "y": y.of(group.trials) * 2}
            traces.append(level | {"mode": "lines", "line": style, "hoverinfo": "skip"})
    layout = {"height": 280, "showlegend": True, "shapes": y.lines("y", "x")}
    layout |= {"xaxis": category_axis(along), "yaxis": y.layout}
    x = f"{axis.key} (in order, not to scale)" if ordered else axis.key
    return figure(f"{metric} by {axis.key}", traces, layout, x=x, y=y.title, note=_note(answer, y))


def _note(answer: Answer, *axes: "_Axis") -> str:
    seeds = counted(answer.seeds, "seed")
    parts = [f"A point is a policy's mean on {seeds} of the search, not its confirmed figure."]
    if any(each.counts_losses for each in axes):
        parts.append("With losses, what is lost counts as late.")
    if drawn := [text for each in axes for text in each.bounds]:
        parts.append(f"Dotted: {listed(drawn)}.")
    return " ".join(parts)


class _Axis:
    def __init__(self, answer: Answer, metric: str) -> None:
        self._metric = metric
        trials = [*answer.trials, *filter(None, [answer.present])]
        means = [mean for each in trials if (mean := each.score(metric).mean) is not None]
        least, most = min(means, default=0), max(means, default=0)
        self.bounds = {
            text: wanted.bound
            for text, wanted in answer.plan.requirements.items()
            if wanted.name == metric and wanted.bound <= _WIDE * most
        }
        """Those that are drawn. One far above every policy would squeeze them together."""
        least, most = min([least, *self.bounds.values()]), max([most, *self.bounds.values()])
        self._unit, suffix = unit_of(metric, most)
        self.counts_losses = any(each.score(metric) != each.metrics[metric] for each in trials)
        self.title = titled(metric, suffix) + (", with losses" if self.counts_losses else "")
        self.layout: Figure = {"ticksuffix": suffix}
        if most > _WIDE * least > 0:
            figures = (1, 2, 5) if most < 1000 * least else (1,)
            ticks = [float(f"{first}e{power}") for power in range(-6, 16) for first in figures]
            labels = [f"{number(tick)}{suffix}" for tick in ticks]
            self.layout |= {"type": "log", "tickvals": ticks, "ticktext": labels, "ticksuffix": ""}
            self.title += ", log scale"

    def lines(self, own: str, other: str) -> list[Figure]:
        """Of its bounds. `own` is "x" or "y"."""
        return [
            {f"{own}0": bound / self._unit, f"{own}1": bound / self._unit}
            | {f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
            | {"type": "line", "line": {"color": colours.RED, "width": 1, "dash": "dot"}}
            for bound in self.bounds.values()
        ]

    def of(self, trials: Sequence[Trial]) -> list[float | None]:
        means = (each.score(self._metric).mean for each in trials)
        return [None if mean is None else mean / self._unit for mean in means]


def _groups(answer: Answer) -> Iterator[_Group]:
    """Those that matter most come last, and so are drawn on top."""
    within = [each for each in answer.trials if _is_within(answer, each)]
    beyond = [each for each in answer.trials if not _is_within(answer, each)]
    name = "mean within the bounds" if answer.plan.requirements else "tried"
    groups = [
        _Group("mean beyond a bound", {"color": colours.GREY, "size": 6, "opacity": 0.55}, beyond),
        _Group(name, {"color": colours.BLUE, "size": 7, "opacity": 0.7}, within),
    ]
    if answer.present:
        marker = {"color": colours.AMBER, "size": 14, "symbol": "diamond", "line": _OUTLINE}
        groups.append(_Group("present", marker, [answer.present]))
    if last := answer.confirmation:
        others = [each.setting for each in last.front if each is not last.best]
        marker = {"color": colours.VIOLET, "size": 11, "line": _OUTLINE}
        chosen = [each for each in answer.trials if each.setting in others]
        groups.append(_Group("run on unseen seeds", marker, chosen))
        marker = {"color": _STARS[wording.tone(answer)], "size": 19, "symbol": "star"}
        best = [each for each in answer.trials if each.setting == last.best.setting]
        groups.append(_Group(wording.best_or_nearest(answer), marker | {"line": _OUTLINE}, best))
    return (each for each in groups if each.trials)


def _is_within(answer: Answer, trial: Trial, but: str = "") -> bool:
    requirements = answer.plan.requirements.values()
    return all(r.met_by(trial.score(r.name).mean) for r in requirements if r.name != but)


def _front(trials: Sequence[Trial], first: Objective, other: Objective) -> list[Trial]:
    """Those that no other beats on both, in order."""

    def cost(trial: Trial, of: Objective) -> float:
        mean = trial.score(of.metric).mean
        return math.inf if mean is None else -mean if of.maximize else mean

    found: list[Trial] = []
    for each in sorted(trials, key=lambda trial: (cost(trial, other), cost(trial, first))):
        if not found or cost(each, first) < cost(found[-1], first):
            found.append(each)
    return found


def _points(
    answer: Answer, group: _Group, x: Sequence[float | None], y: Sequence[float | None]
) -> Figure:
    return {"name": group.name, "mode": "markers", "marker": group.marker, "x": x, "y": y} | {
        "cliponaxis": False,
        "hovertext": [_hover_text(answer, each) for each in group.trials],
        "hovertemplate": "%{hovertext}<extra></extra>",
    }


def _hover_text(answer: Answer, trial: Trial) -> str:
    setting = [f"<b>{plain(f'{key} = {value}', 80)}</b>" for key, value in trial.setting.items()]
    figures, bounds = [], list(answer.plan.requirements)
    for name, found in trial.metrics.items():
        figures.append(f"{plain(name, 80)}: {show_value(name, found.mean, bounds)}")
        if (score := trial.score(name)) != found:
            figures.append(f"with losses: {show_value(name, score.mean, bounds)}")
    return "<br>".join([*(setting or ["<b>the present policy</b>"]), *figures])
