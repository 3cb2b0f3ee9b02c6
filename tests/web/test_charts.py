"""A run's charts and timelines show what happened, and say what they show."""

import random
from itertools import pairwise

import pytest
from support.commands import ask, run, scenario_file
from support.html import visitor

from gridfleet.analysis import timeseries
from gridfleet.common.units import DAY, HOUR, NEVER, YEAR, parse_duration
from gridfleet.web.pages.plots import Line, histogram, short_labels
from gridfleet.web.pages.time_plots import Mark, TimeAxis, averages

SITES = [{"name": "T2_A"}, {"name": "T2_B"}, {"name": "T2_C"}]


def soak(*arguments, status=0, **scenario):
    run("soak", scenario_file({"sites": SITES} | scenario), "--force", *arguments, status=status)
    return visitor()


def labels(figure):
    return {each["text"] for each in figure["layout"]["annotations"]}


def area(trace):
    return sum(y * (b - a) for y, (a, b) in zip(trace["y"], pairwise(trace["x"]), strict=False))


def test_the_mean_under_way_obeys_littles_law_though_arrivals_are_in_step_with_the_intervals():
    stream = {"rate": "1/6h", "for": "30d", "destination": "T2_A", "publish": False}
    get = soak(transfers=[stream], grid={"fts": {"duration": "84m", "failure_rate": 0}})
    latency = ask("status")["metrics"]["transfer.latency.max"]
    expected = latency / (6 * 3600)
    assert expected == pytest.approx(0.24, abs=0.01)
    traces = get("").traces("transfer-under-way")
    assert set(traces.pop("peak of all")["y"]) == {1}
    totals = [sum(each) for each in zip(*(trace["y"] for trace in traces.values()), strict=True)]
    assert totals[:119] == pytest.approx([expected] * 119, abs=0.001)


@pytest.mark.parametrize("seed", range(5))
def test_means_and_peaks_are_those_of_a_count_at_every_millisecond(seed, monkeypatch):
    monkeypatch.setattr(timeseries, "INTERVALS", 6)
    rng = random.Random(seed)
    end = rng.choice([5000, 5300])
    starts = [rng.randrange(0, end + 1, 100) for _ in range(12)]
    stays = [(at, at + rng.choice([0, 1, 500, 3000]), rng.choice("ab")) for at in starts]
    changes = [(at, key, 1) for at, _, key in stays] + [(at, key, -1) for _, at, key in stays]
    found = timeseries.add_up(sorted(each for each in changes if each[0] <= end), end)

    def count(time, keys):
        return sum(start <= time < stop for start, stop, key in stays if key in keys)

    for n, (start, stop) in enumerate(pairwise(found.times)):
        times = range(start, stop)
        assert found.means["a"][n] == pytest.approx(sum(count(t, "a") for t in times) / len(times))
        assert found.peaks[n] == max(count(time, "ab") for time in times)
        assert found.counts["b"][n + 1] == count(stop, "b")


@pytest.mark.parametrize(
    ("peak", "slots", "axes"),
    [
        (4, 5, {"mean": "y", "peak of all": "y", "all slots": "y"}),
        (40, 50, {"mean": "y", "peak of all": "y2", "all slots": "y2"}),
        (4, 50, {"mean": "y", "peak of all": "y"}),
    ],
)
def test_no_line_shares_an_axis_with_one_that_would_flatten_it(peak, slots, axes):
    mean, ceiling = Line("mean", "blue", [2]), Line("all slots", "grey", [slots])
    axis = TimeAxis(0, HOUR, [])
    figure = averages("Slots", axis, [0, HOUR], [mean], [peak], of="slots", ceiling=ceiling)
    assert {trace["name"]: trace.get("yaxis", "y") for trace in figure["data"]} == axes
    assert ("all slots: 50" in figure["note"]) == ("all slots" not in axes)


def test_one_high_mean_does_not_leave_all_the_others_flat_under_their_peaks():
    times, means = [n * HOUR for n in range(6)], Line("mean", "blue", [0.5, 0.5, 7, 0.5, 0.5])
    axis = TimeAxis(0, times[-1], [])
    figure = averages("Transfers", axis, times, [means], [6, 6, 15, 6, 6], of="transfers")
    assert figure["data"][-1]["yaxis"] == "y2"


def test_the_area_under_slots_in_use_is_the_time_that_jobs_held_them():
    get = soak(jobs=[{"count": 7, "runtime": "50m", "site_whitelist": ["T2_A"]}])
    core_hours = ask("status")["metrics"]["job.core_hours"]
    slots = get("charts")
    assert slots.figures["slots"]["layout"]["xaxis"]["title"]["text"] == "simulated time (minutes)"
    assert area(slots.traces("slots")["T2_A"]) == pytest.approx(60 * core_hours, rel=0.001)


@pytest.mark.parametrize("at", ["0s", "5d"])
def test_work_that_starts_in_its_final_state_does_not_stretch_the_axis(at):
    copy = {"destination": "T2_A", "publish": False}
    get = soak(
        transfers=[copy | {"name": "new"}, copy | {"name": "old", "state": "DONE", "at": at}],
        requests=[{"name": "mc", "state": "announced"}],
        grid={"fts": {"duration": "10m", "failure_rate": 0}},
    )
    ended = get("").figures["transfer-ended"]
    axis = ended["layout"]["xaxis"]
    assert axis["title"]["text"] == "simulated time (minutes)"
    assert 10 <= axis["range"][1] <= 20
    left_out = ("DONE: 1", "1 more arrived later, in a final state")
    assert (ended["data"][0]["name"], ended["note"]) == (
        left_out if at == "5d" else ("DONE: 2", "")
    )


@pytest.mark.parametrize("sigma", [0.001, 0.5, 4])
def test_every_time_is_in_the_bin_that_names_it_and_uneven_bins_are_called_so(sigma):
    rng = random.Random(1)
    times = sorted(round(rng.lognormvariate(8, sigma)) for _ in range(300))
    figure = histogram("Latency", times, "blue", x="latency", of="files")
    (bars,), widths = figure["data"], set()
    assert sum(bars["y"]) == len(times)
    for label, count in zip(bars["hovertext"], bars["y"], strict=True):
        low, high = (parse_duration(t) / 1000 for t in label.split(":")[0].split(" to under "))
        assert count == sum(low <= time < high for time in times)
        widths.add(high - low)
    assert ("uneven" in figure["layout"]["xaxis"]["title"]["text"]) == (len(widths) > 1)


def test_long_names_that_differ_get_labels_that_differ():
    names = [f"a long beginning, {middle}, and a long ending" for middle in ("1h", "2h", "2h1")]
    assert short_labels(names, 20) == ["…1h…", "…2h…", "…2h1…"]
    tables = [
        f"{{lognormal = {{sigma = {n}, median = 10m, at most ten hours}}}}" for n in (0.5, 0.9)
    ]
    assert short_labels(tables, 20) == ["…sigma = 0.5…", "…sigma = 0.9…"]
    assert len(set(short_labels([f"{'x' * 30}{n}{'x' * 30}" for n in range(3)], 20))) == 3


def test_years_of_windows_get_a_row_for_each_site_and_leave_the_plot_unshaded():
    marks = [Mark(site, day * DAY, day * DAY + HOUR) for site in "AB" for day in range(3650)]
    layout = TimeAxis(0, 10 * YEAR, marks).layout
    assert [shape["type"] for shape in layout["shapes"]] == ["path"] * 4
    assert {note["text"] for note in layout["annotations"]} == {"A", "B"}


def test_a_single_fault_keeps_its_row_beside_one_that_recurs_at_many_sites():
    marks = [Mark(f"site {n}", n * DAY, (n + 1) * DAY, "storage") for n in range(30)]
    rows = labels({"layout": TimeAxis(0, YEAR, [*marks, Mark("fts", 0, HOUR, "fts")]).layout})
    assert {"fts", "24 more"} < rows


def test_an_outage_with_no_end_is_drawn_to_the_edge_and_does_not_tint_the_plot():
    line, _, strip = TimeAxis(0, 10 * HOUR, [Mark("A", HOUR, NEVER)]).layout["shapes"]
    assert (line["type"], line["x0"]) == ("line", 1)
    assert strip["path"].startswith("M1.000000000,3H10.000000000")


def test_a_timeline_has_only_the_faults_that_bear_on_its_work_and_labels_its_waits():
    task = {"name": "t", "jobs": 1, "runtime": "1h", "destination": "T2_B", "publish": False}
    bearing = {
        "destination": {"target": "T2_B", "duration": "90m"},
        "ran-there": {"target": "T2_A", "kind": "drain", "duration": "10m"},
        "moved-it": {"target": "post_job", "kind": "down", "at": "5m", "duration": "1m"},
    }
    others = {
        "elsewhere": {"target": "T2_C", "affects": ["storage", "compute"], "duration": "9h"},
        "closed-elsewhere": {"target": "T2_C", "kind": "drain"},
        "runs-no-job-there": {"target": "T2_B", "affects": "compute"},
        "before-the-transfer": {"target": "fts", "duration": "30m"},
        "other-link": {"target": "T2_B->T2_A", "kind": "slow-link", "duration": "9h"},
        "no-tape": {"target": "hpss"},
        "other-daemon": {"target": "ms_monitor", "kind": "down"},
    }
    get = soak(
        tasks=[task | {"site_whitelist": ["T2_A"]}],
        faults=[fault | {"name": name} for name, fault in (bearing | others).items()],
        retry={"transfer": {"cooloff": "2h"}},
    )
    page = get("timeline?entity=node&id=t/1")
    assert {label.split()[1] for label in labels(page.figures["timeline"])} == set(bearing)
    assert "waited 2h in RETRY" in page.figures["timeline"]["layout"]["yaxis"]["ticktext"][-1]
    assert page.figures["timeline"]["title"] == "Timeline of node t/1"


def test_a_job_that_cannot_start_shows_what_closes_its_sites():
    drains = [{"name": s, "target": s, "kind": "drain", "duration": "9h"} for s in ("T2_A", "T2_C")]
    jobs = [{"name": "j", "site_whitelist": ["T2_A"]}]
    get = soak("--until", "2h", status=4, jobs=jobs, faults=drains)
    assert labels(get("timeline?entity=job&id=j").figures["timeline"]) == {"fault T2_A (drain)"}
