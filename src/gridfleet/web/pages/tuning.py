"""The plots of a tuning. Each point is a policy, on the seeds that all of them met."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gridfleet.common.formatting import number
from gridfleet.sweep.aggregate import show_value
from gridfleet.tune.answer import Answer, Trial
from gridfleet.tune.plan import Objective
from gridfleet.tune.ranges import Varied
from gridfleet.tune.wording import is_recommended
from gridfleet.web.pages import colours
from gridfleet.web.pages.plots import Figure, plain
from gridfleet.web.pages.sweeps import category_axis, unit_of

_WIDE = 10
"""An axis whose values differ by more than this factor is logarithmic."""
_OUTLINE = {"color": "white", "width": 1.5}


class Plot(NamedTuple):
    title: str
    figure: Figure


class _Group(NamedTuple):
    name: str
    marker: Figure
    trials: list[Trial]


def trade_offs(answer: Answer) -> Iterator[Plot]:
    """The first objective against each other one, and against each requirement's metric."""
    plan = answer.plan
    first, *others = plan.objectives
    across = {each.metric: each for each in others}
    for wanted in plan.requirements.values():
        across.setdefault(wanted.name, Objective(wanted.name, maximize=">" in wanted.comparison))
    for name in plan.metrics if not across else ():
        across[name] = Objective(name)
    across.pop(first.metric, None)
    for other in across.values() if answer.trials else ():
        yield Plot(f"against {other.metric}", _trade_off(answer, first, other))


def by_key(answer: Answer) -> Iterator[Plot]:
    """The first objective against each varied key."""
    for axis in answer.plan.axes if answer.trials else ():
        yield Plot(f"by {axis.key}", _along(answer, axis))


def _trade_off(answer: Answer, first: Objective, other: Objective) -> Figure:
    plan = answer.plan
    bounds = [each.bound for each in plan.requirements.values() if each.name == other.metric]
    x, y = _Axis(answer, other.metric, bounds), _Axis(answer, first.metric)
    allowed = [each for each in answer.trials if _is_within(answer, each, but=other.metric)]
    front = _front(allowed, first, other)
    line = {"name": "front", "mode": "lines", "x": x.of(front), "y": y.of(front)}
    traces = [line | {"line": {"color": colours.BLUE, "width": 1.5}, "hoverinfo": "skip"}]
    traces += [_points(answer, g, x.of(g.trials), y.of(g.trials)) for g in _groups(answer)]
    shapes = [
        {"type": "line", "x0": at, "x1": at, "yref": "paper", "y0": 0, "y1": 1}
        | {"line": {"color": colours.RED, "width": 1, "dash": "dot"}}
        for at in (bound / x.unit for bound in bounds)
    ]
    layout = {"height": 400, "showlegend": True, "legend": {"y": 1.02, "yanchor": "bottom"}}
    layout |= {"xaxis": x.layout, "yaxis": y.layout | {"fixedrange": False}, "shapes": shapes}
    return {"data": traces, "layout": layout}


def _along(answer: Answer, axis: Varied) -> Figure:
    """The present policy is a level line where its value is not among those tried."""
    y, traces = _Axis(answer, answer.plan.objectives[0].metric), []
    for group in _groups(answer):
        values = [(t.setting or answer.plan.present)[axis.key] for t in group.trials]
        if all(value in axis.values for value in values):
            places = [float(axis.values.index(value)) for value in values]
            traces.append(_points(answer, group, places, y.of(group.trials)))
        else:
            style = {"color": colours.AMBER, "width": 1.5, "dash": "dash"}
            level = {"x": [-0.5, len(axis.values) - 0.5], "y": y.of(group.trials) * 2}
            traces.append(level | {"mode": "lines", "line": style, "hoverinfo": "skip"})
    layout = {"height": 280, "xaxis": category_axis(axis.values), "yaxis": y.layout}
    return {"data": traces, "layout": layout}


class _Axis:
    def __init__(self, answer: Answer, metric: str, bounds: Sequence[float] = ()) -> None:
        self._metric = metric
        trials = [*answer.trials, *filter(None, [answer.present])]
        means = [mean for each in trials if (mean := each.score(metric).mean) is not None]
        least, most = min([*means, *bounds], default=0), max([*means, *bounds], default=0)
        self.unit, suffix = unit_of(metric, most)
        title = f"{metric}, with losses" if metric in answer.late else metric
        self.layout: Figure = {"title": {"text": plain(title, 60)}, "ticksuffix": suffix}
        if most > _WIDE * least > 0:
            figures = (1, 2, 5) if most < 1000 * least else (1,)
            ticks = [float(f"{figure}e{power}") for power in range(-6, 16) for figure in figures]
            labels = [f"{number(tick)}{suffix}" for tick in ticks]
            self.layout |= {"type": "log", "tickvals": ticks, "ticktext": labels, "ticksuffix": ""}

    def of(self, trials: Sequence[Trial]) -> list[float | None]:
        means = (each.score(self._metric).mean for each in trials)
        return [None if mean is None else mean / self.unit for mean in means]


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
        good = is_recommended(answer)
        marker = {"color": colours.GREEN if good else colours.RED, "size": 19, "symbol": "star"}
        best = [each for each in answer.trials if each.setting == last.best.setting]
        groups.append(_Group("best" if good else "nearest", marker | {"line": _OUTLINE}, best))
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
    figures = [f"{plain(n, 80)}: {show_value(n, each.mean)}" for n, each in trial.metrics.items()]
    return "<br>".join([*(setting or ["<b>the present policy</b>"]), *figures])
