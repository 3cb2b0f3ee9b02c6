"""Figures whose x axis is simulated time, with the faults and changes of settings above them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import pairwise
from typing import NamedTuple

from gridfleet.analysis.timeline import TimelineEntity, TimelineEvent
from gridfleet.common.formatting import counted, number
from gridfleet.common.states import Category, State
from gridfleet.common.units import DAY, HOUR, MINUTE, NEVER, YEAR, show_duration
from gridfleet.web.pages import colours
from gridfleet.web.pages.plots import (
    ONLY_TEXT,
    Figure,
    Line,
    count_axis,
    figure,
    plain,
    row_axis,
    short_labels,
)

_UNITS = ((YEAR, "years", 3 * YEAR), (DAY, "days", 4 * DAY), (HOUR, "hours", 2 * HOUR))
"""Each with the time beyond which it is used."""
_MOST_SHADED = 8
"""With more marks than this, shading them would hide the plot."""
_MOST_ROWS = 8
_ROW_PIXELS = 21
_STRIP_PIXELS = 5
_BINS = 120
"""A row with more marks than this is cut into as many bins."""
_OPACITIES = (0.25, 0.45, 0.65, 0.85, 1)
_MOST_PARTS = 14
_FLATTENS = 2.5
"""A line this many times as high as another would make that one too flat to read."""
_WAITS = (Category.QUEUED, Category.PENDING, Category.COOLOFF, Category.FINISHING)


class Mark(NamedTuple):
    """A period, or an instant if it ends as it starts. Marks with one label share a row."""

    label: str
    start: int
    end: int
    family: str = ""
    """The fault that it belongs to, which may have a label for each of many sites."""
    colour: str = colours.RED


class TimeAxis:
    """Each label of a mark has a row of its own above the plot, so that none can overlap."""

    def __init__(self, start: int, end: int, marks: Iterable[Mark]) -> None:
        self._start, self._end = start, max(end, start + MINUTE)
        self._unit, unit = next(((u, n) for u, n, at in _UNITS if end > at), (MINUTE, "minutes"))
        self.title = f"simulated time ({unit})"
        self._marks = [mark for mark in marks if mark.start <= self._end and mark.end >= start]
        self._rows = _rows(self._marks)
        binned = any(len(row) > _BINS for row in self._rows.values())
        self.notes = ["a fault's strip is darker where it holds more of the time"] if binned else []

    def length(self, time: float) -> float:
        return round(time / self._unit, 9)

    @cached_property
    def layout(self) -> Figure:
        few = self._marks if len(self._marks) <= _MOST_SHADED else []
        shapes, labels = [shape for mark in few for shape in self._shade(mark)], []
        rows = zip(short_labels(list(self._rows), 42), self._rows.values(), strict=True)
        for place, (label, row) in enumerate(reversed(list(rows))):
            bottom = 3 + place * _ROW_PIXELS
            shapes += self._strip(row, bottom)
            labels.append(_row_label(label, row, bottom + _STRIP_PIXELS - 1))
        return {
            "xaxis": {"range": [self.length(self._start), self.length(self._end)]}
            | {"hoverformat": ".2~f", "ticks": "outside", "ticklen": 3},
            "shapes": shapes,
            "annotations": labels,
            "margin": {"t": len(labels) * _ROW_PIXELS},
        }

    def _span(self, mark: Mark) -> tuple[int, int]:
        return max(mark.start, self._start), min(mark.end, self._end)

    def _shade(self, mark: Mark) -> list[Figure]:
        """A mark that would tint most of the plot gets lines at its ends alone."""
        start, end = self._span(mark)
        line = {"line": {"color": mark.colour, "width": 1, "dash": "dot"}}
        line_at = line | {"type": "line", "yref": "paper", "y0": 0, "y1": 1}
        if 0 < 2 * (end - start) < self._end - self._start:
            span = {"x0": self.length(start), "x1": self.length(end)}
            return [line_at | span | {"type": "rect", "fillcolor": f"{mark.colour}1c"}]
        ends = (
            self.length(time) for time in sorted({start, end}) if self._start < time < self._end
        )
        return [line_at | {"x0": x, "x1": x} for x in ends]

    def _strip(self, row: Sequence[Mark], bottom: int) -> list[Figure]:
        def boxes(spans: Iterable[tuple[int, int]], colour: str, opacity: float = 1) -> Figure:
            top = bottom + _STRIP_PIXELS
            ends = ((self.length(start), self.length(end)) for start, end in spans)
            path = "".join(f"M{x0:.9f},{bottom}H{x1:.9f}V{top}H{x0:.9f}Z" for x0, x1 in ends)
            place = {"type": "path", "yref": "paper", "ysizemode": "pixel", "yanchor": 1}
            look = {"fillcolor": colour, "fillrule": "nonzero", "opacity": opacity}
            return place | look | {"path": path, "line": {"color": colour, "width": 1}}

        track, colour = boxes([(self._start, self._end)], colours.TRACK), row[0].colour
        if len(row) <= _BINS:
            return [track, boxes(map(self._span, row), colour)]
        return [track, *(boxes(spans, colour, shade) for shade, spans in self._bins(row).items())]

    def _bins(self, row: Sequence[Mark]) -> dict[float, list[tuple[int, int]]]:
        """By opacity, which grows with the share of a bin that the marks cover."""
        width = -(-(self._end - self._start) // _BINS)
        covered: Counter[int] = Counter()
        for mark in row:
            first, last = (time - self._start for time in self._span(mark))
            for place in range(first // width, max(first, last - 1) // width + 1):
                covered[place] += min(last, (place + 1) * width) - max(first, place * width)
        full = width * len({mark.label for mark in row})
        found = defaultdict(list)
        for place, time in sorted(covered.items()):
            opacity = _OPACITIES[min(len(_OPACITIES) * time // full, len(_OPACITIES) - 1)]
            left = self._start + place * width
            found[opacity].append((left, min(left + width, self._end)))
        return found


def _rows(marks: Iterable[Mark]) -> dict[str, list[Mark]]:
    """Of too many, the last row takes those of the faults with most sites that hold least."""
    rows: defaultdict[str, list[Mark]] = defaultdict(list)
    for mark in marks:
        rows[mark.label].append(mark)
    if len(rows) > _MOST_ROWS:
        sizes = Counter(row[0].family for row in rows.values())
        held = {label: sum(mark.end - mark.start for mark in row) for label, row in rows.items()}
        ranked = sorted(rows, key=lambda label: (sizes[rows[label][0].family], -held[label]))
        rest = ranked[_MOST_ROWS - 1 :]
        rows[f"{len(rest)} more"] = [mark for label in rest for mark in rows.pop(label)]
    return rows


def _row_label(label: str, row: Sequence[Mark], bottom: int) -> Figure:
    lines = [f"{counted(len(row), 'time')}. The longest:"] if len(row) > 8 else []
    for mark in nlargest(8, row, key=lambda mark: mark.end - mark.start):
        lasts = ", with no end" if mark.end >= NEVER else ""
        if mark.start < mark.end < NEVER:
            lasts = f", for {show_duration(mark.end - mark.start)}"
        lines.append(f"{plain(mark.label)}: at {show_duration(mark.start)}{lasts}")
    return (
        {"xref": "paper", "x": 0, "xanchor": "left", "yref": "paper", "y": 1, "yanchor": "bottom"}
        | {"yshift": bottom, "borderpad": 0, "showarrow": False, "text": label}
        | {"font": {"color": row[0].colour, "size": 10.5}, "hovertext": "<br>".join(lines)}
    )


def averages(
    title: str,
    axis: TimeAxis,
    times: Sequence[int],
    lines: Sequence[Line],
    peaks: Sequence[int],
    *,
    of: str,
    ceiling: Line | None = None,
) -> Figure:
    """Stacked means over the intervals between `times`, under a line of their peaks.

    Peaks far above the means get a panel of their own. A ceiling far above the peaks is not drawn.
    """
    x = [axis.length(time) for time in times]

    def steps(name: str, values: Sequence[float], **line: object) -> Figure:
        y = [round(value, 4) for value in (*values, values[-1])]
        trace = {"x": x, "y": y, "name": name, "mode": "lines", "hovertemplate": "%{y:,.2~f}"}
        return trace | {"line": {"shape": "hv", **line}}

    names = short_labels([line.name for line in lines], 30)
    traces = [
        steps(name, line.counts, color=line.colour, width=0)
        | {"stackgroup": "all", "fillcolor": line.colour}
        for name, line in zip(names, lines, strict=True)
    ]
    lengths = [later - earlier for earlier, later in pairwise(times)]
    area = sum(mean * t for line in lines for mean, t in zip(line.counts, lengths, strict=True))
    notes = [
        f"each step is the mean over {show_duration(lengths[0])}",
        f"overall mean {number(area / times[-1])}, peak {max(peaks):,}",
    ]
    above, top = [steps("peak of all", peaks, color=colours.INK, width=0.8)], max(peaks)
    if ceiling and ceiling.counts[0] > _FLATTENS * top:
        notes.append(f"{ceiling.name}: {ceiling.counts[0]:,}")
    elif ceiling:
        above.append(steps(ceiling.name, ceiling.counts, color=ceiling.colour, dash="dash"))
        top = max(top, int(ceiling.counts[0]))
    layout = axis.layout | {"hovermode": "x unified", "showlegend": True, "yaxis": count_axis(top)}
    means = list(map(sum, zip(*(line.counts for line in lines), strict=True)))
    if top > _FLATTENS * max(means) or sum(peaks) > _FLATTENS * sum(means):
        layout |= _two_panels(top)
        above = [trace | {"yaxis": "y2"} for trace in above]
    note = " · ".join(notes + axis.notes)
    return figure(title, traces + above, layout, x=axis.title, y=f"{of} (mean number)", note=note)


def _two_panels(top: int) -> Figure:
    """The layout for means, and above them on the axis `y2` for peaks that reach `top`."""
    upper = {"domain": [0.76, 1], "range": [0, 1.2 * top], "tickvals": [0, top]}
    return {
        "height": 300,
        "hoversubplots": "axis",
        "yaxis": {"domain": [0, 0.68], "rangemode": "tozero"},
        "yaxis2": upper
        | {"title": {"text": "peak"}, "zeroline": True, "zerolinecolor": colours.GREY},
    }


def totals(
    title: str, axis: TimeAxis, times: Sequence[int], lines: Sequence[Line], *, of: str, note: str
) -> Figure:
    """Counts at `times`. The legend gives the last of each, which may be too small to see."""
    x = [axis.length(time) for time in times]
    traces = [
        {"x": x, "y": counts, "name": f"{plain(name)}: {counts[-1]:,}", "meta": plain(name)}
        | {"mode": "lines" if x[1:] else "markers", "line": {"color": colour, "width": 2}}
        | {"hovertemplate": "%{meta}: %{y:,}<extra></extra>"}
        for name, colour, counts in lines
    ]
    top = max(max(line.counts) for line in lines)
    layout = axis.layout | {"hovermode": "x unified", "showlegend": True, "yaxis": count_axis(top)}
    note = " · ".join(filter(None, [note, *axis.notes]))
    return figure(title, traces, layout, x=axis.title, y=f"{of} (number so far)", note=note)


class _Stay(NamedTuple):
    row: int
    move: TimelineEvent
    time: int


def timeline(
    title: str, parts: Sequence[TimelineEntity], marks: Iterable[Mark], now: int
) -> list[Figure]:
    """A row for each part, in as many figures as it takes for each to fit on a page."""
    start = min(part.moves[0].time for part in parts)
    unfinished = any(part.state in part.state.machine.live for part in parts)
    end = now if unfinished else max(part.moves[-1].time for part in parts)
    margin = max(end - start, MINUTE) // 60
    axis = TimeAxis(start - margin, end + margin, marks)
    count = -(-len(parts) // _MOST_PARTS)
    cuts = [len(parts) * n // count for n in range(count + 1)]
    return [
        _timeline(f"{title} ({n} of {count})" if count > 1 else title, axis, parts[a:b], end)
        for n, (a, b) in enumerate(pairwise(cuts), 1)
    ]


def _timeline(title: str, axis: TimeAxis, parts: Sequence[TimelineEntity], end: int) -> Figure:
    """A bar for each state that a part stayed in, and a dot for each end of an attempt."""
    stays: defaultdict[tuple[str, str], list[_Stay]] = defaultdict(list)
    endings: defaultdict[tuple[str, str], list[_Stay]] = defaultdict(list)
    ids, labels = short_labels([part.id for part in parts], 26), []
    for row, part in enumerate(parts):
        waited: Counter[State] = Counter()
        for move, until in zip(part.moves, [*(m.time for m in part.moves[1:]), end], strict=True):
            state, time = move.target, until - move.time
            look, settled = (state.label, colours.of_state(state)), state in state.machine.settled
            if settled or state.name in ("RETRY", "COOLOFF", "RESCHEDULED"):
                endings[look].append(_Stay(row, move, 0))
            if not settled and time > 0:
                stays[look].append(_Stay(row, move, time))
                if state.category in _WAITS:
                    waited[state] += time
        waits = [f"waited {show_duration(t)} in {s.label}" for s, t in waited.most_common(2)]
        small = "".join(f'<br><span style="font-size:10px">{wait}</span>' for wait in waits)
        labels.append(f"<b>{part.entity}</b> {ids[row]}{small}")
    traces = [_bars(axis, *look, each) for look, each in stays.items()]
    traces += [
        _dots(axis, *look, each) | {"showlegend": look not in stays}
        for look, each in endings.items()
    ]
    layout = axis.layout | {
        "height": 50 + 48 * len(parts),
        "barmode": "overlay",
        "showlegend": True,
        "xaxis": axis.layout["xaxis"] | {"showgrid": True},
        "yaxis": row_axis(labels),
        "uniformtext": {"minsize": 10, "mode": "hide"},
    }
    note = " · ".join(["a bar is the time in a state; a dot is the end of an attempt", *axis.notes])
    return figure(title, traces, layout, x=axis.title, y="work", note=note, min_width=600)


def _bars(axis: TimeAxis, name: str, colour: str, stays: Sequence[_Stay]) -> Figure:
    return _of_state(name, stays) | {
        "type": "bar",
        "orientation": "h",
        "base": [axis.length(stay.move.time) for stay in stays],
        "x": [axis.length(stay.time) for stay in stays],
        "width": 0.6,
        "marker": {"color": colour},
        "text": [f"{name} {show_duration(stay.time)}" for stay in stays],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
    }


def _dots(axis: TimeAxis, name: str, colour: str, endings: Sequence[_Stay]) -> Figure:
    return _of_state(name, endings) | {
        "mode": "markers",
        "x": [axis.length(each.move.time) for each in endings],
        "marker": {"color": colour, "size": 12, "line": {"color": "white", "width": 1.5}},
    }


def _of_state(name: str, stays: Sequence[_Stay]) -> Figure:
    return {"name": name, "y": [stay.row for stay in stays]} | {
        "hovertext": list(map(_hover_text, stays)),
        "hovertemplate": ONLY_TEXT,
    }


def _hover_text(stay: _Stay) -> str:
    move, how_long = stay.move, f" for {show_duration(stay.time)}" if stay.time else ""
    lines = (f"attempt {move.attempt}, at {show_duration(move.time)}", move.site, move.reason)
    return "<br>".join(
        [f"<b>{move.target.label}</b>{how_long}", *(plain(x, 90) for x in lines if x)]
    )
