"""Plotly figures, as the JSON that plotly.js takes. static/plots.js adds the look they share.

Plotly reads every label as markup, and a hover template as a format. So users' text goes through
`plain`, and reaches a hover only as data.
"""

import html
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from gridfleet.analysis.timeseries import ROUND_TIMES, round_step
from gridfleet.common.formatting import listed
from gridfleet.common.redaction import redact
from gridfleet.common.units import DAY, SECOND, show_duration

Figure = dict[str, Any]

ONLY_TEXT = "%{hovertext}<extra></extra>"
_BINS = 24
_UNIT_NAMES = {"d": "days", "h": "hours", "m": "minutes", "s": "seconds", "ms": "milliseconds"}


class Line(NamedTuple):
    name: str
    colour: str
    counts: Sequence[float]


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

    Where cutting out the middle would lose the difference, the parts that all share are cut first.
    A part such as `sigma = 0.5` is kept whole, or the label would not say what differs.
    """
    texts = [redact(text) for text in texts]
    different = len(set(texts))
    if len({plain(text, most) for text in texts}) < different:
        words = [re.findall(r"(?:\w+ ?= ?)?[^\W_]+(?:\.\d+)?|.", text, re.DOTALL) for text in texts]
        shared = set(words[0]).intersection(*words)
        cut = [_without(each, shared) for each in words]
        texts = cut if len(set(cut)) == different else texts
    while len({plain(text, most) for text in texts}) < different:
        most += 2
    return [plain(text, most) for text in texts]


def _without(words: Sequence[str], shared: set[str]) -> str:
    runs = ((is_shared, "".join(run)) for is_shared, run in groupby(words, shared.__contains__))
    return "".join("…" if is_shared and len(run) > 3 else run for is_shared, run in runs)


def count_axis(top: float) -> Figure:
    """An axis with ticks only at whole numbers."""
    return {"rangemode": "tozero", **({"dtick": 1} if top < 6 else {})}


def row_axis(labels: Sequence[str]) -> Figure:
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": labels,
        "range": [len(labels) - 0.5, -0.5],
        "showgrid": False,
        "fixedrange": True,
    }


def bars(
    title: str,
    counts: Mapping[str, int],
    colour: str,
    *,
    x: str,
    of: str,
    note: str = "",
    edges: Mapping[int, str] | None = None,
) -> Figure:
    """With `edges`, the bars are bins, and those are the labels at the left of some of them."""
    places = list(range(len(counts)))
    trace: Figure = {
        "type": "bar",
        "x": places,
        "y": list(counts.values()),
        # The outline shows a bar that is too low to see beside the others.
        "marker": {"color": colour}
        | {"line": {"color": colour, "width": [1 if count else 0 for count in counts.values()]}},
        "hovertext": [f"{label}: {count:,}" for label, count in counts.items()],
        "hovertemplate": ONLY_TEXT,
    }
    axis: Figure
    if edges:
        axis = {"tickvals": [place - 0.5 for place in edges], "ticktext": list(edges.values())}
        axis |= {"ticks": "outside", "autotickangles": [0, -90]}
    else:
        axis = {"tickvals": places, "ticktext": list(counts)}
        trace |= {"texttemplate": "%{y:,}", "textposition": "outside", "cliponaxis": False}
    spare = max(0, 4 - len(places)) / 2  # so that a single bar does not fill the plot
    axis |= {"range": [-0.6 - spare, len(places) - 0.4 + spare], "fixedrange": True}
    layout = {
        "height": 200,
        "xaxis": axis,
        "yaxis": count_axis(max(counts.values())),
        "bargap": 0.15 if edges else 0.3,
    }
    return figure(title, [trace], layout, x=x, y=f"{of} (number)", note=note)


def histogram(
    title: str, seconds: Sequence[float], colour: str, *, x: str, of: str, note: str = ""
) -> Figure:
    """Takes sorted times. A few distinct ones get a bar each; a long tail gets bins that grow."""
    times = [round(each * SECOND) for each in seconds]
    if len(set(times)) <= 6:
        counts = Counter(map(show_duration, times))
        x = f"{x} ({_units_in(list(counts))}){', not to scale' if len(counts) > 2 else ''}"
        return bars(title, counts, colour, x=x, of=of, note=note)
    least, most = times[0], times[-1]
    if most > 20 * times[len(times) // 2]:
        round_times = [0, *ROUND_TIMES, *(2**n * 30 * DAY for n in range(1, 12))]
        edges = round_times[
            bisect_right(round_times, least) - 1 : bisect_right(round_times, most) + 1
        ]
        bins, most_labels = "uneven bins, wider to the right", 18
    else:
        step = round_step(most - least, _BINS)
        edges = list(range(least - least % step, most + step + 1, step))
        bins, most_labels = f"bins of {show_duration(step)}", 6
    found = Counter(bisect_right(edges, time) - 1 for time in times)
    ticks = [show_duration(edge) for edge in edges]
    binned = {f"{a} to under {b}": found[n] for n, (a, b) in enumerate(pairwise(ticks))}
    labels = {n: ticks[n] for n in range(0, len(ticks), -(-len(ticks) // most_labels))}
    x = f"{x} ({_units_in(list(labels.values()))}), in {bins}"
    return bars(title, binned, colour, x=x, of=of, note=note, edges=labels)


def _units_in(durations: Sequence[str]) -> str:
    text = " ".join(each for each in durations if each != "0s") or "0s"
    used = set(re.findall("[a-z]+", text))
    names = [name for unit, name in _UNIT_NAMES.items() if unit in used]
    return listed(names) if len(names) < 3 else f"{names[-1]} to {names[0]}"


def stacked_rows(
    title: str, rows: Sequence[str], lines: Sequence[Line], *, x: str, y: str
) -> Figure:
    """A bar for each row, with a part for each line."""
    places, names = list(range(len(rows))), short_labels([line.name for line in lines], 90)
    traces = [
        {"type": "bar", "orientation": "h", "y": places, "x": counts, "marker": {"color": colour}}
        | {"name": label, "hovertext": [f"{count:,}: {plain(name, 80)}" for count in counts]}
        | {"hovertemplate": ONLY_TEXT}
        for label, (name, colour, counts) in zip(names, lines, strict=True)
    ]
    top = max(map(sum, zip(*(line.counts for line in lines), strict=True)))
    layout = {
        "barmode": "stack",
        "showlegend": True,
        "height": max(110, 50 + 30 * len(rows)),
        "xaxis": {"showgrid": True, **count_axis(top)},
        "yaxis": row_axis(short_labels(rows, 22)),
    }
    return figure(title, traces, layout, x=x, y=y)
