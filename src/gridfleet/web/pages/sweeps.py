"""The plots of a sweep: for each metric, curves with intervals and a heat map."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from gridfleet.common.units import DAY, HOUR, MINUTE, SECOND
from gridfleet.scenario.expectations import Dimension, Metric
from gridfleet.sweep.aggregate import Cell, SettingVerdict, Sweep, show_value
from gridfleet.sweep.plan import Axis
from gridfleet.web.pages import colours
from gridfleet.web.pages.plots import Figure, plain

_DASHES = ("solid", "dash", "dot", "dashdot")
_HEAT = [[0, "#f0f5fd"], [0.5, "#9cc3f5"], [1, "#1e4596"]]

Grid = dict[str, list[Cell]]
"""A row for each combination of the other keys, with a cell for each value along x."""


class MetricPlots(NamedTuple):
    metric: str
    curves: Figure
    heat: Figure | None


def draw(sweep: Sweep) -> Iterator[MetricPlots]:
    axes = sweep.plan.axes
    if not axes:
        return
    along = max(axes, key=lambda axis: (len(axis.values), axis.key not in sweep.plan.by))
    others = [axis for axis in axes if axis is not along]
    keys = [along.key, *(axis.key for axis in others)]
    cells = {tuple(cell.setting[key] for key in keys): cell for cell in sweep.cells}
    grid = {
        " · ".join(values): [cells[value, *values] for value in along.values]
        for values in product(*(axis.values for axis in others))
    }
    across = " · ".join(axis.key for axis in others)
    for metric in sweep.plan.metrics:
        if any(cell.metrics[metric].mean is not None for cell in sweep.cells):
            heat = _heat_map(metric, along, across, grid) if others else None
            yield MetricPlots(metric, _curves(metric, along, across, grid), heat)


def _curves(metric: str, along: Axis, across: str, grid: Grid) -> Figure:
    top = max(cell.metrics[metric].mean or 0 for row in grid.values() for cell in row)
    unit, suffix = unit_of(metric, top)

    def scaled(value: float | None, origin: float | None = 0) -> float | None:
        return None if value is None or origin is None else abs(value - origin) / unit

    traces = []
    for number, (name, row) in enumerate(grid.items()):
        found, colour = [cell.metrics[metric] for cell in row], colours.of_series(number)
        offset = (number - (len(grid) - 1) / 2) * min(0.04, 0.4 / len(grid))
        hollow = [cell.verdict not in (SettingVerdict.MEETS, SettingVerdict.RAN) for cell in row]
        dash = _DASHES[number // len(colours.SERIES) % len(_DASHES)]
        traces.append(
            {
                "name": plain(name, 40),
                "mode": "lines+markers",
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
                | {"color": ["white" if each else colour for each in hollow]},
                "hovertext": [_hover_text(metric, cell) for cell in row],
                "hovertemplate": "%{hovertext}<extra></extra>",
            }
        )
    layout = {
        "height": 330,
        "showlegend": bool(across),
        "legend": {"title": {"text": plain(across, 60)}, "y": 1.02, "yanchor": "bottom"},
        "xaxis": category_axis(along.key, along.values),
        "yaxis": {"ticksuffix": suffix, "rangemode": "tozero"},
    }
    return {"data": traces, "layout": layout}


def _heat_map(metric: str, along: Axis, across: str, grid: Grid) -> Figure:
    rows = list(grid.values())
    trace = {
        "type": "heatmap",
        "z": [[cell.metrics[metric].mean for cell in row] for row in rows],
        "text": [[_cell_text(metric, cell) for cell in row] for row in rows],
        "texttemplate": "%{text}",
        "textfont": {"size": 12},
        "hovertext": [[_hover_text(metric, cell) for cell in row] for row in rows],
        "hovertemplate": "%{hovertext}<extra></extra>",
    } | {"colorscale": _HEAT, "zmin": 0, "showscale": False, "xgap": 3, "ygap": 3}
    trace["zmax"] = max(cell.metrics[metric].mean or 0 for row in rows for cell in row) or 1
    layout = {
        "height": max(330, 90 + 26 * len(rows)),
        "xaxis": category_axis(along.key, along.values) | {"showline": False},
        "yaxis": category_axis(across, list(grid)) | {"range": [len(rows) - 0.5, -0.5]},
    }
    return {"data": [trace], "layout": layout}


def category_axis(title: str, values: Sequence[str]) -> Figure:
    """Values are evenly spaced, in the order given: they need not be numbers."""
    return {
        "title": {"text": plain(title, 60)},
        "tickvals": list(range(len(values))),
        "ticktext": [plain(value, 24) for value in values],
        "range": [-0.5, len(values) - 0.5],
        "showgrid": False,
        "fixedrange": True,
    }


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


def _cell_text(metric: str, cell: Cell) -> str:
    mean = show_value(metric, cell.metrics[metric].mean)
    return f"{mean} ✓" if cell.verdict is SettingVerdict.MEETS else mean


def _hover_text(metric: str, cell: Cell) -> str:
    found = cell.metrics[metric]
    mean, low, high = (show_value(metric, each) for each in (found.mean, found.low, found.high))
    interval = "" if found.low is None else f" ({low} to {high})"
    setting = (plain(f"{key} = {value}", 80) for key, value in cell.setting.items())
    return "<br>".join([f"<b>{mean}</b>{interval}", *setting, cell.verdict])
