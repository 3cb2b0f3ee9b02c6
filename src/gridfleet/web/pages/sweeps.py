"""The plots of a sweep: for each metric, curves with intervals and a heat map."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple, SupportsFloat

from gridfleet.common.units import DAY, HOUR, MINUTE, SECOND, parse_duration, parse_rate, parse_size
from gridfleet.scenario.expectations import Dimension, Metric
from gridfleet.sweep.aggregate import Cell, SettingVerdict, Sweep, show_value
from gridfleet.sweep.answer import FLATTERED_MEANS, SweepAnswer
from gridfleet.sweep.plan import Axis
from gridfleet.web.pages import colours
from gridfleet.web.pages.plots import Figure, figure, plain, short_labels

_DASHES = ("solid", "dash", "dot", "dashdot")
_HEAT = [[0, "#f0f5fd"], [0.5, "#9cc3f5"], [1, "#1e4596"]]
_UNITS = {"%": "percent", "d": "days", "h": "hours", "m": "minutes", "s": "seconds"}
_LABEL = 24
"""The characters in a label on an axis."""
_CHARACTER_PIXELS = 7.5
_HALF_A_PAGE = 560
"""In pixels. A heat map that needs more goes under its curves, not beside them."""

_QUANTITIES: tuple[Callable[[str], SupportsFloat], ...] = (
    lambda text: float(text.removesuffix("%")) / (100 if text.endswith("%") else 1),
    parse_duration,
    parse_size,
    parse_rate,
)


class MetricPlots(NamedTuple):
    curves: Figure
    heat: Figure | None

    @property
    def side_by_side(self) -> bool:
        return bool(self.heat and self.heat["min_width"] <= _HALF_A_PAGE)


def draw(sweep: Sweep, answer: SweepAnswer) -> Iterator[MetricPlots]:
    if sweep.plan.axes:
        grid = _Grid(sweep, answer)
        for metric in sweep.plan.metrics:
            if any(cell.metrics[metric].mean is not None for cell in sweep.cells):
                heat = grid.heat_map(metric) if grid.across else None
                yield MetricPlots(grid.curves(metric), heat)


def in_order(values: Sequence[str]) -> list[str] | None:
    """Sorted, if all are numbers, durations, sizes or rates. Names have no order, and give None."""
    texts = {value: value.strip("\"'").lower() for value in values}
    endless = {value: math.inf for value in values if texts[value] in ("never", "unlimited")}
    for read in _QUANTITIES:
        with suppress(ValueError):
            sizes = {value: endless.get(value) or float(read(texts[value])) for value in values}
            return sorted(values, key=sizes.__getitem__)
    return None


class _Grid:
    """A row for each combination of the other keys, with a cell for each value along x."""

    def __init__(self, sweep: Sweep, answer: SweepAnswer) -> None:
        self._answer = answer
        axes = [Axis(a.key, tuple(in_order(a.values) or a.values)) for a in sweep.plan.axes]
        self._along = along = max(axes, key=lambda a: (a.key in sweep.plan.by, len(a.values)))
        self._ordered = in_order(along.values) is not None
        others = [axis for axis in axes if axis is not along]
        keys = [along.key, *(axis.key for axis in others)]
        cells = {tuple(cell.setting[key] for key in keys): cell for cell in sweep.cells}
        self._rows = {
            " · ".join(values): [cells[value, *values] for value in along.values]
            for values in product(*(axis.values for axis in others))
        }
        self._cells = sweep.cells
        self.across = " · ".join(axis.key for axis in others)

    def curves(self, metric: str) -> Figure:
        unit, suffix = unit_of(metric, self._top(metric))

        def scaled(value: float | None, origin: float | None = 0) -> float | None:
            return None if value is None or origin is None else abs(value - origin) / unit

        traces, count = [], len(self._rows)
        names = short_labels(list(self._rows), 40)
        for number, (name, row) in enumerate(zip(names, self._rows.values(), strict=True)):
            found, colour = [cell.metrics[metric] for cell in row], colours.of_series(number)
            offset = (number - (count - 1) / 2) * min(0.04, 0.4 / count)
            marks = [self._answer.mark(cell, metric) for cell in row]
            dash = _DASHES[number // len(colours.SERIES) % len(_DASHES)]
            traces.append(
                {
                    "name": name,
                    "mode": "lines+markers" if self._ordered else "markers",
                    "cliponaxis": False,
                    "x": [place + offset for place in range(len(row))],
                    "y": [scaled(each.mean) for each in found],
                    "error_y": {
                        "array": [scaled(each.high, each.mean) for each in found],
                        "arrayminus": [scaled(each.low, each.mean) for each in found],
                        "thickness": 1.3,
                        "width": 4,
                        "color": colour,
                    },
                    "line": {"color": colour, "width": 2, "dash": dash},
                    "marker": {"size": 9, "line": {"color": colour, "width": 2}}
                    | {"color": [colour if _passed(cell) else "white" for cell in row]}
                    | {"symbol": ["triangle-down" if each else "circle" for each in marks]},
                    "hovertext": [self._hover_text(metric, cell) for cell in row],
                    "hovertemplate": "%{hovertext}<extra></extra>",
                }
            )
        layout = {
            "height": 300,
            "showlegend": bool(self.across),
            "legend": {"title": {"text": plain(self.across, 60)}},
            "xaxis": category_axis(self._along.values),
            "yaxis": {"ticksuffix": suffix, "rangemode": "tozero"},
        }
        notes = ["Means over seeds, with 95% intervals."]
        if all(cell.metrics[metric].low is None for cell in self._cells):
            notes = ["One seed, so there are no intervals."]
        if not all(map(_passed, self._cells)):
            notes.append("A hollow point missed an expectation or is not complete.")
        if self._is_marked(metric):
            notes.append("A triangle leaves out lost work, so it looks better than it is.")
        return figure(
            f"{metric} by {self._along.key}",
            traces,
            layout,
            x=f"{self._along.key} (evenly spaced)" if self._ordered else self._along.key,
            y=titled(metric, suffix),
            note=" ".join(notes),
        )

    def heat_map(self, metric: str) -> Figure:
        rows = list(self._rows.values())
        texts = [[self._cell_text(metric, cell) for cell in row] for row in rows]
        trace = {
            "type": "heatmap",
            "z": [[cell.metrics[metric].mean for cell in row] for row in rows],
            "text": texts,
            "texttemplate": "%{text}",
            "textfont": {"size": 12},
            "hovertext": [[self._hover_text(metric, cell) for cell in row] for row in rows],
            "hovertemplate": "%{hovertext}<extra></extra>",
        } | {"colorscale": _HEAT, "showscale": False, "xgap": 3, "ygap": 3}
        trace |= {"zmin": 0, "zmax": self._top(metric) or 1}
        down = category_axis(list(self._rows)) | {"range": [len(rows) - 0.5, -0.5]}
        layout = {
            "height": max(300, 90 + 26 * len(rows)),
            "xaxis": category_axis(self._along.values) | {"showline": False},
            "yaxis": down,
        }
        label = max(map(len, short_labels(list(self._rows), _LABEL)))
        column = 1 + max(len(text) for row in texts for text in row)
        characters = column * len(self._along.values) + label
        notes = ["Darker is higher."]
        if any(cell.verdict is SettingVerdict.MEETS for cell in self._cells):
            notes.append("✓ meets the expectations.")
        if self._is_marked(metric):
            notes.append(FLATTERED_MEANS)
        return figure(
            f"Mean {metric}",
            [trace],
            layout,
            x=self._along.key,
            y=self.across,
            note=" ".join(notes),
            min_width=round(70 + _CHARACTER_PIXELS * characters),
        )

    def _top(self, metric: str) -> float:
        return max(cell.metrics[metric].mean or 0 for cell in self._cells)

    def _is_marked(self, metric: str) -> bool:
        return any(self._answer.mark(cell, metric) for cell in self._cells)

    def _cell_text(self, metric: str, cell: Cell) -> str:
        text = show_value(metric, cell.metrics[metric].mean, cell.expectations)
        text += self._answer.mark(cell, metric)
        return f"{text} ✓" if cell.verdict is SettingVerdict.MEETS else text

    def _hover_text(self, metric: str, cell: Cell) -> str:
        found = cell.metrics[metric]
        values = (found.mean, found.low, found.high)
        mean, low, high = (show_value(metric, each, cell.expectations) for each in values)
        interval = "" if found.low is None else f" ({low} to {high})"
        setting = (plain(f"{key} = {value}", 80) for key, value in cell.setting.items())
        return "<br>".join([f"<b>{mean}</b>{interval}", *setting, cell.verdict])


def _passed(cell: Cell) -> bool:
    return cell.verdict in (SettingVerdict.MEETS, SettingVerdict.RAN)


def category_axis(values: Sequence[str]) -> Figure:
    """Values are evenly spaced, in the order given: they need not be numbers."""
    return {
        "tickvals": list(range(len(values))),
        "ticktext": short_labels(values, _LABEL),
        "range": [-0.5, len(values) - 0.5],
        "showgrid": False,
        "fixedrange": True,
    }


def titled(metric: str, suffix: str) -> str:
    """The title of a metric's axis, whose ticks have the suffix that `unit_of` gave."""
    what = Metric.parse(metric).what
    unit = "core hours" if "core_hours" in what else "bytes" if what == "bytes" else "count"
    return f"{metric} ({_UNITS.get(suffix, unit)})"


def unit_of(metric: str, top: float) -> tuple[float, str]:
    """What to divide a metric by for an axis that reaches `top`, and its ticks' suffix."""
    match Metric.parse(metric).dimension:
        case Dimension.SHARE:
            return 0.01, "%"
        case Dimension.TIME:
            units = ((DAY, "d"), (HOUR, "h"), (MINUTE, "m"))
            return next(((u / SECOND, s) for u, s in units if top * SECOND >= 3 * u), (1, "s"))
        case Dimension.NUMBER:
            return 1, ""
