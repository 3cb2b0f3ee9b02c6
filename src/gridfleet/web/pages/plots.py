"""Plotly figures, as the JSON that plotly.js takes. static/plots.js adds the look they share.

Plotly reads every label as markup, and a hover template as a format. So users' text goes through
`plain`, and reaches a hover only as data.
"""

import html
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from gridfleet.analysis.timeline import TimelineEntity, TimelineEvent
from gridfleet.analysis.timeseries import ROUND_TIMES, round_step
from gridfleet.common.formatting import counted
from gridfleet.common.redaction import redact
from gridfleet.common.units import DAY, HOUR, MINUTE, NEVER, SECOND, show_duration
from gridfleet.web.pages import colours

Figure = dict[str, Any]

_BINS = 24
_LABELLED_MARKS = 6
_MOST_SHADED = 16
"""With more windows than this, shading would hide the plot, so they get rows above it."""
_WINDOW_ROWS = 8
_WINDOW_BINS = 400
_ROW_PIXELS = 13
_HEIGHT = 220
"""Of a plot, as pages.css has it."""
_OPACITIES = (0.35, 0.65, 1)
_ONLY_TEXT = "%{hovertext}<extra></extra>"


class Mark(NamedTuple):
    """A period to shade or, if it has no end, an instant to draw a line at."""

    label: str
    start: int
    end: int | None = None
    colour: str = colours.RED


class Line(NamedTuple):
    name: str
    colour: str
    counts: Sequence[int]


def plain(text: str, most: int = 200) -> str:
    text = redact(text)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return html.escape(text, quote=False)


def figure(
    title: str,
    traces: Sequence[Figure],
    layout: Figure,
    *,
    x: str,
    y: str,
    note: str = "",
    min_width: int = 0,
) -> Figure:
    """Every chart is made here, so that each has a title and the axis titles `x` and `y`.

    An axis title names its unit: "latency (hours)". The `note` goes under the title, inside the
    image. A chart with less room than `min_width` pixels scrolls on a screen and shrinks on paper.
    """
    axes = {
        axis: layout.get(axis, {}) | {"title": {"text": plain(text)}}
        for axis, text in (("xaxis", x), ("yaxis", y))
    }
    heading = {"title": plain(title), "note": plain(note, 500)}
    return heading | {"min_width": min_width, "data": list(traces), "layout": layout | axes}


def short_labels(texts: Sequence[str], most: int) -> list[str]:
    """Markup for texts cut to `most` characters, or as few more as it takes to tell them apart.

    Where cutting out the middle would lose the difference, the words that all share are cut first.
    """
    texts = [redact(text) for text in texts]
    different = len(set(texts))
    if len({plain(text, most) for text in texts}) < different:
        words = [re.findall(r"[^\W_]+|.", text, re.DOTALL) for text in texts]
        shared = set(words[0]).intersection(*words)
        cut = [_without(each, shared) for each in words]
        texts = cut if len(set(cut)) == different else texts
    while len({plain(text, most) for text in texts}) < different:
        most += 2
    return [plain(text, most) for text in texts]


def _without(words: Sequence[str], shared: set[str]) -> str:
    runs = ((is_shared, "".join(run)) for is_shared, run in groupby(words, shared.__contains__))
    return "".join("…" if is_shared and len(run) > 3 else run for is_shared, run in runs)


@dataclass(frozen=True)
class _TimeAxis:
    start: int
    end: int

    @property
    def _unit(self) -> tuple[int, str]:
        if self.end > 4 * DAY:
            return DAY, "d"
        return (HOUR, "h") if self.end > 2 * HOUR else (MINUTE, "m")

    def length(self, time: float) -> float:
        return round(time / self._unit[0], 6)

    def layout(
        self, marks: Iterable[Mark], *, labelled: bool = True, height: int = _HEIGHT
    ) -> Figure:
        shapes, labels = [], []
        shown = [m for m in marks if m.start <= self.end and (m.end or m.start) >= self.start]
        windows = [mark for mark in shown if mark.end is not None]
        rows = _window_rows(windows) if len(windows) > _MOST_SHADED else {}
        for mark in (each for each in shown if each.end is None or not rows):
            until = mark.start if mark.end is None else min(mark.end, self.end)
            x = self.length(max(mark.start, self.start))
            line = {"color": mark.colour, "width": 1, "dash": "dot"}
            where = {"x0": x, "x1": self.length(until), "yref": "paper", "y0": 0, "y1": 1}
            if mark.end is None:
                shapes.append(where | {"type": "line", "line": line})
            else:
                shapes.append(
                    where | {"type": "rect", "line": line, "fillcolor": f"{mark.colour}22"}
                )
            labels.append((x, mark))
        span = [self.length(self.start), self.length(max(self.end, self.start + MINUTE))]
        notes = _headings(labels, span) if labelled else []
        top = _ROW_PIXELS + 3 if labels else 3
        for label, row in reversed(rows.items()) if labelled else ():
            shapes += self._row_shapes(row, top)
            notes.append(_row_label(label, row, top))
            top += _ROW_PIXELS
        layout: Figure = {
            "xaxis": {"range": span, "ticksuffix": self._unit[1], "hoverformat": ".2~f"},
            "shapes": shapes,
            "annotations": notes,
        }
        if rows and labelled:
            layout |= {"margin": {"t": top + 6, "l": 110}, "height": height + top}
        return layout

    def _row_shapes(self, row: Sequence[Mark], bottom: int) -> list[Figure]:
        """The time is cut into bins. The more of a bin is within windows, the darker it is."""
        width = max(1, -(-(self.end - self.start) // _WINDOW_BINS))
        covered: Counter[int] = Counter()
        for mark in row:
            first = max(mark.start, self.start) - self.start
            last = min(mark.end or 0, self.end) - self.start
            for place in range(first // width, -(-last // width)):
                covered[place] += min(last, (place + 1) * width) - max(first, place * width)
        paths: defaultdict[float, str] = defaultdict(str)
        for place, time in sorted(covered.items()):
            left, right = (self.length(self.start + each * width) for each in (place, place + 1))
            opacity = _OPACITIES[min(len(_OPACITIES) * time // width, len(_OPACITIES) - 1)]
            paths[opacity] += f"M{left},{bottom}H{right}V{bottom + _ROW_PIXELS - 3}H{left}Z"
        return [
            {"type": "path", "path": path, "yref": "paper", "ysizemode": "pixel", "yanchor": 1}
            | {"fillcolor": row[0].colour, "opacity": opacity, "line": {"width": 0}}
            for opacity, path in paths.items()
        ]


def _window_rows(windows: Iterable[Mark]) -> dict[str, list[Mark]]:
    """A row for each site or fault. Of too many, those with the fewest windows share the last."""
    rows: defaultdict[str, list[Mark]] = defaultdict(list)
    for mark in windows:
        rows[mark.label.partition(": ")[0]].append(mark)
    if len(rows) > _WINDOW_ROWS:
        rare = sorted(rows, key=lambda label: -len(rows[label]))[_WINDOW_ROWS - 1 :]
        rows[f"{len(rare)} more"] = [mark for label in rare for mark in rows.pop(label)]
    return rows


def _row_label(label: str, row: Sequence[Mark], bottom: int) -> Figure:
    longest = sorted((((m.end or 0) - m.start, m) for m in row), reverse=True)[:5]
    lines = [f"{plain(label)}: {counted(len(row), 'window')}. The longest:"]
    for length, mark in longest:
        lasts = "for good" if mark.end == NEVER else show_duration(length)
        lines.append(f"{lasts} from {show_duration(mark.start)} ({plain(mark.label)})")
    return (
        {"xref": "paper", "x": 0, "xanchor": "right", "yref": "paper", "y": 1, "yanchor": "bottom"}
        | {"yshift": bottom - 3, "showarrow": False, "font": {"color": row[0].colour, "size": 10}}
        | {"text": plain(label, 17), "hovertext": "<br>".join(lines)}
    )


def _headings(marks: list[tuple[float, Mark]], span: list[float]) -> list[Figure]:
    """Marks that begin too close together share a heading."""
    groups: list[tuple[float, list[Mark]]] = []
    for x, mark in sorted(marks):
        if not groups or x - groups[-1][0] > (span[1] - span[0]) / _LABELLED_MARKS:
            groups.append((x, []))
        groups[-1][1].append(mark)
    return [
        {"x": x, "yref": "paper", "y": 1, "yanchor": "bottom", "xanchor": "left"}
        | {"showarrow": False, "font": {"color": first.colour, "size": 11}}
        | {"text": plain(first.label, 22) + (f" +{len(more)}" if more else "")}
        | {"hovertext": "<br>".join(plain(each.label) for each in [first, *more[:20]])}
        for x, (first, *more) in groups
    ]


def over_time(
    times: Sequence[int],
    lines: Sequence[Line],
    marks: Iterable[Mark],
    *,
    stacked: bool = True,
    ceiling: int | None = None,
) -> Figure:
    axis = _TimeAxis(0, times[-1])
    x = [axis.length(time) for time in times]
    traces: list[Figure] = [
        {"x": x, "y": counts, "name": plain(name, 30), "mode": "lines"}
        | {"line": {"color": colour, "width": 0 if stacked else 2, "shape": "hv"}}
        | ({"stackgroup": "all", "fillcolor": colour} if stacked else {})
        | {"hovertemplate": "%{y:,}"}
        for name, colour, counts in lines
    ]
    if ceiling:
        style = {"color": colours.GREY, "width": 1.5, "dash": "dash"}
        traces.append(
            {"x": [0, x[-1]], "y": [ceiling] * 2, "name": "all slots", "mode": "lines"}
            | {"line": style, "hoverinfo": "skip"}
        )
    top = max(map(sum, zip(*(line.counts for line in lines), strict=True)), default=0)
    layout = {
        "hovermode": "x unified",
        "showlegend": True,
        "yaxis": _count_axis(top + (ceiling or 0)),
    }
    return {"data": traces, "layout": layout | axis.layout(marks, labelled=stacked)}


def _count_axis(top: float) -> Figure:
    """An axis with ticks only at whole numbers."""
    return {"rangemode": "tozero", **({"dtick": 1} if top < 6 else {})}


def bars(counts: Mapping[str, int], colour: str, ticks: Sequence[str] = ()) -> Figure:
    """With `ticks`, the bars are bins, and those are the edges between them."""
    places = list(range(len(counts)))
    trace: Figure = {
        "type": "bar",
        "x": places,
        "y": list(counts.values()),
        "marker": {"color": colour},
        "hovertext": [f"{label}: {count:,}" for label, count in counts.items()],
        "hovertemplate": _ONLY_TEXT,
    }
    axis: Figure
    if ticks:
        every = -(-len(ticks) // 6)
        edges = [place - 0.5 for place in range(len(ticks))]
        axis = {"tickvals": edges[::every], "ticktext": ticks[::every], "ticks": "outside"}
    else:
        axis = {"tickvals": places, "ticktext": list(counts)}
        trace |= {"texttemplate": "%{y:,}", "textposition": "outside", "cliponaxis": False}
    spare = max(0, 4 - len(places)) / 2  # so that a single bar does not fill the plot
    axis |= {"range": [-0.6 - spare, len(places) - 0.4 + spare], "fixedrange": True}
    layout = {
        "xaxis": axis,
        "yaxis": _count_axis(max(counts.values())),
        "bargap": 0.08 if ticks else 0.3,
    }
    return {"data": [trace], "layout": layout}


def histogram(seconds: Sequence[float], colour: str) -> Figure:
    """Takes sorted times. A few distinct ones get a bar each; a long tail gets bins that grow."""
    times = [round(each * SECOND) for each in seconds]
    if len(set(times)) <= 6:
        return bars(Counter(map(show_duration, times)), colour)
    least, most = times[0], times[-1]
    if most > 20 * times[len(times) // 2]:
        round_times = [0, *ROUND_TIMES, *(2**n * 30 * DAY for n in range(1, 12))]
        edges = round_times[
            bisect_right(round_times, least) - 1 : bisect_right(round_times, most) + 1
        ]
    else:
        step = round_step(most - least, _BINS)
        edges = list(range(least - least % step, most + step + 1, step))
    found = Counter(bisect_right(edges, time) - 1 for time in times)
    ticks = [show_duration(edge) for edge in edges]
    bins = {f"{a} to under {b}": found[n] for n, (a, b) in enumerate(pairwise(ticks))}
    return bars(bins, colour, ticks)


def stacked_rows(rows: Sequence[str], lines: Sequence[Line]) -> Figure:
    """A bar for each row, with a part for each line."""
    places = list(range(len(rows)))
    traces = [
        {"type": "bar", "orientation": "h", "y": places, "x": counts, "marker": {"color": colour}}
        | {"hovertext": [f"{count:,}: {plain(name, 80)}" for count in counts]}
        | {"hovertemplate": _ONLY_TEXT}
        for name, colour, counts in lines
    ]
    top = max(map(sum, zip(*(line.counts for line in lines), strict=True)))
    layout = {
        "barmode": "stack",
        "height": 60 + 30 * len(rows),
        "xaxis": {"showgrid": True, **_count_axis(top)},
        "yaxis": _row_axis([plain(row, 26) for row in rows]),
    }
    return {"data": traces, "layout": layout}


def _row_axis(labels: Sequence[str]) -> Figure:
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": labels,
        "range": [len(labels) - 0.5, -0.5],
        "showgrid": False,
        "fixedrange": True,
    }


def timeline(parts: Sequence[TimelineEntity], marks: Iterable[Mark], now: int) -> Figure:
    """A row for each part: a bar for each state that it stayed in, and a dot for each ending."""
    start = min(part.moves[0].time for part in parts)
    unfinished = any(part.state in part.state.machine.live for part in parts)
    end = now if unfinished else max(part.moves[-1].time for part in parts)
    margin = max(end - start, MINUTE) // 60
    axis = _TimeAxis(start - margin, end + margin)
    stays: list[tuple[int, TimelineEvent, int]] = []
    endings: list[tuple[int, TimelineEvent]] = []
    for row, part in enumerate(parts):
        for move, until in zip(part.moves, [*(m.time for m in part.moves[1:]), end], strict=True):
            settled = move.target in move.target.machine.settled
            if settled or move.target.name in ("RETRY", "COOLOFF", "RESCHEDULED"):
                endings.append((row, move))
            if not settled and until > move.time:
                stays.append((row, move, until - move.time))
    stayed = {
        "type": "bar",
        "orientation": "h",
        "y": [row for row, _, _ in stays],
        "base": [axis.length(move.time) for _, move, _ in stays],
        "x": [axis.length(time) for _, _, time in stays],
        "marker": {"color": [colours.of_state(move.target) for _, move, _ in stays]},
        "text": [move.target.label for _, move, _ in stays],
        "hovertext": [_hover_text(move, f" for {show_duration(time)}") for _, move, time in stays],
        "hovertemplate": _ONLY_TEXT,
    } | {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0, "width": 0.68}
    ended = {
        "mode": "markers",
        "y": [row for row, _ in endings],
        "x": [axis.length(move.time) for _, move in endings],
        "marker": {"color": [colours.of_state(move.target) for _, move in endings], "size": 12}
        | {"line": {"color": "white", "width": 1.5}},
        "hovertext": [_hover_text(move, "") for _, move in endings],
        "hovertemplate": _ONLY_TEXT,
    }
    height = 70 + 30 * len(parts)
    layout: Figure = {"height": height} | axis.layout(marks, height=height)
    layout |= {
        "yaxis": _row_axis([f"<b>{part.entity}</b> {plain(part.id, 36)}" for part in parts]),
        "uniformtext": {"minsize": 10, "mode": "hide"},
    }
    layout["xaxis"]["showgrid"] = True
    return {"data": [stayed, ended], "layout": layout}


def _hover_text(move: TimelineEvent, how_long: str) -> str:
    lines = (
        f"attempt {move.attempt}, at {show_duration(move.time)}",
        move.site,
        move.reason,
    )
    return "<br>".join(
        [f"<b>{move.target.label}</b>{how_long}", *(plain(x, 90) for x in lines if x)]
    )
