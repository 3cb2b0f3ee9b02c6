"""A file of samples, however it was saved, gives the same rows or a message with the cause."""

import random
from pathlib import Path

import pytest
from support.commands import ask, run

from gridfleet.common.errors import BadInput
from gridfleet.scenario import csv_reader
from gridfleet.scenario.loader import load_scenario

HEADER = "source,destination,duration,error\n"
CLEAN = f'{HEADER}A,B,12.5,\nA,B,1234,\nA,B,3,"HTTP 500, again"\nB,A,60,\n'
ROWS = {
    "a->b": [(12_500, None), (1_234_000, None), (3000, "HTTP 500, again")],
    "b->a": [(60_000, None)],
}


def load(content, service="fts", **keys):
    Path("s.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_scenario({"grid": {service: {"samples": "s.csv", **keys}}})


def rows(content, service="fts", **keys):
    (samples,) = load(content, service, **keys).samples
    return {
        place: list(zip(each.durations, [None] * each.successes + [*each.failures], strict=True))
        for place, each in samples.places.items()
    }


def seconds(*cells, heading="duration"):
    lines = "".join(f"A;{number:03};{cell};\n" for number, cell in enumerate(cells))
    found = rows(f"source;destination;{heading};error\n{lines}", columns={"duration": heading})
    return [duration / 1000 for ((duration, _),) in found.values()]


SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title and empty rows": f'sep=,\n"Transfers, by source\n\n,,,\n{CLEAN},,,\n\n',
    "german": "Export;;;\nSource;Destination;Duration;Error\nA;B;12,5;\nA;B;1.234;\n"
    "A;B;3,00;HTTP 500, again\n;;;\nB;A;60;\n",
    "tabs": "source\tdestination\tduration\terror\nA\tB\t12.5\t\nA\tB\t1234\t\n"
    "A\tB\t3\tHTTP 500, again\nB\tA\t60\t\n",
    "typed": ' SOURCE , Destination, duration (s), error\na, b , 12.5\nA_Disk, B, "1,234", OK\n'
    'A, B, 3s, "HTTP 500,\n again"\nB, A, 0:01:00, NULL',
    "other columns and order": ",error,vo,duration,destination,source\n0,-,cms,60,A,B\n"
    '1,"HTTP 500, again",cms,3,B,A\n2,,cms,1.234E+03,B,A\n3,,cms,12.5,B,A\n',
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "two exports joined": CLEAN.replace("B,A", f"\ufeff{HEADER}B,A"),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_rows_and_hash(form):
    assert rows(SAVED[form]) == ROWS
    hashes = {load(text).scenario.grid.fts.samples_hash for text in (SAVED[form], CLEAN)}
    assert len(hashes) == 1


def test_columns_maps_other_names_and_the_heading_gives_the_unit():
    columns = {"source": "src", "destination": "DST", "duration": "tr_time_ms", "error": "Reason"}
    text = "SRC,dst,tr_time_ms,reason\nA,B,1500,\n"
    assert rows(text, columns=columns) == {"a->b": [(1500, None)]}
    assert "'tr_time_ms' is taken to be 1ms" in load(text, columns=columns).notices[-1]


HEADINGS = {
    0.002: ["t_millis", "ms", "durationms", "TimeMS", "milliseconds", "time (in ms)"],
    2: ["CommittedTime", "seconds", "Times", "s_time", "d_time", "min time (s)", "CMS time"],
    120: ["minutes", "MINUTES", "min", "Time [min]", "minutes_in_slot", "time (min.)", "wallmins"],
    7200: ["WallClockHr", "hours", "h", "HoursRun", "WALLHOURS", "time (h) total", "time/h"],
    172_800: ["days", "Days elapsed"],
}


@pytest.mark.parametrize("expected", HEADINGS)
def test_a_heading_that_names_a_unit_is_read_in_it(expected):
    for heading in HEADINGS[expected]:
        assert seconds("2", heading=heading) == [expected], heading


@pytest.mark.parametrize(
    ("heading", "message"),
    [
        ("min_duration", "minutes or a minimum"),
        ("hours (s)", "names the units hours and s"),
        ("microseconds", "not one of the units"),
        ("time_µs", "not one of the units"),
        ("Dauer in Minuten", "not one of the units"),
        ("months", "not one of the units"),
    ],
)
def test_a_heading_whose_unit_is_unclear_is_refused(heading, message):
    with pytest.raises(BadInput, match=message):
        seconds("2", heading=heading)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["1,234", "2,345.5"], [1234, 2345.5]),
        (["1.234", "1.000.000"], [1234, 1_000_000]),
        (["1 234,5", "1'234"], [1234.5, 1234]),
        (["1,5 min", "2 hours", "1h 30m", "0 s"], [90, 7200, 5400, 0]),
        (["1+02:03:04", "1 day, 0:00:01", "0:00:01,5"], [93_784, 86_401, 1.5]),
    ],
)
def test_a_column_shows_how_its_numbers_are_written(cells, expected):
    assert seconds(*cells) == expected


def test_any_numbers_read_the_same_in_either_notation():
    draw = random.Random(1)
    values = [0.5, *(round(10 ** draw.uniform(-1, 7), draw.randrange(4)) for _ in range(200))]
    english = [f"{value:,}".removesuffix(".0") for value in values]
    german = [text.translate(str.maketrans(".,", ",.")) for text in english]
    assert seconds(*english) == seconds(*german) == values


def test_exit_codes_are_whole_numbers_however_they_are_shown():
    text = 'site,runtime,Exit Code\nA,1,0,\nA,3,8021.0,\nA,4,"50,664",\nA,5,-1,\n'
    expected = [(1000, None), (3000, 8021), (4000, 50664), (5000, -1)]
    assert rows(text, "condor") == {"a": expected}


def test_words_for_a_success_are_no_errors_but_errors_may_contain_them():
    good = ["Succeeded", "COMPLETED", "Transfer finished successfully.", "200 OK", "no errors"]
    bad = ["not OK", "Completed with errors", "System error in read: Success", "unknown"]
    found = rows(HEADER + "".join(f"A,B,1,{cell}\n" for cell in good + bad))
    assert [error for _, error in found["a->b"]] == [None] * len(good) + sorted(bad)


def test_a_file_with_no_success_says_so():
    notice = load(f"{HEADER}A,B,1,Erfolg\nA,B,1,Zeit abgelaufen\n").notices[-1]
    assert "No row is a success: even 'Erfolg' is taken as an error" in notice


def test_truth_values_under_a_heading_such_as_success_are_refused():
    with pytest.raises(BadInput, match="row 2: Success: 'false' could mean"):
        load("source,destination,duration,Success\nA,B,1,false\n", columns={"error": "success"})


@pytest.mark.parametrize("success", ["A,B,1,", "A,B,1,0", "A,B,1.0"])
def test_a_number_is_an_error_where_the_file_shows_that_it_is_no_fraction(success):
    assert rows(f"{HEADER}{success}\nA,B,2,110\n") == {"a->b": [(1000, None), (2000, "110")]}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("A,1,5\nA,2,25\n", "row 2: runtime: 1,5 could be .* decimal comma"),
        ("A,1,8021\nA,2,\n", "row 3: exit_code: an empty cell could be a success"),
        ("A,0,undefined\n", "none of its rows is a measurement: rows that never ran: 1"),
    ],
)
def test_exit_codes_that_could_mean_two_things_are_refused(lines, message):
    with pytest.raises(BadInput, match=message):
        load(f"site,runtime,exit_code\n{lines}", "condor")


@pytest.mark.parametrize("nothing", ["undefined", "", "NULL", "NaN", "[?????]"])
def test_jobs_that_never_ran_or_have_no_exit_code_are_counted_and_are_no_successes(nothing):
    lines = ["A,6.0,0", "A,5.0,2", "_,0.0,_", "A,0,0", "A,_,_", "A,-1,0", "A,9.0,_", "_,77.0,1"]
    text = "\n".join(["site,runtime,code", *lines]).replace("_", nothing)
    assert rows(text, "condor", columns={"exit_code": "code"}) == {"a": [(6000, None), (5000, 2)]}
    assert (
        load(text, "condor", columns={"exit_code": "code"})
        .notices[-1]
        .endswith(
            "Left out are rows that never ran: 4 (the first is row 4); "
            "rows that ran and have no exit code: 1 (the first is row 8); "
            "rows that have no site: 1 (the first is row 9, 1 failed)."
        )
    )


def test_transfers_with_no_site_duration_or_outcome_are_counted():
    (samples,) = load(f"{HEADER}A,B,0,\nA,,1,\nA,B,NULL,refused\nA,B,5,ACTIVE\n").samples
    assert samples.rows == 1
    assert [(each.reason, each.rows, each.failures) for each in samples.left_out] == [
        ("have no site", 1, 0),
        ("have no duration", 1, 1),
        ("have no outcome", 1, 0),
    ]


def test_check_shows_the_unit_and_the_rows_that_are_left_out():
    Path("s.csv").write_text("site,minutes,exit_code\nA,2,0\nA,0,undefined\n")
    Path("s.toml").write_text('[grid.condor]\nsamples = "s.csv"\ncolumns.runtime = "minutes"')
    assert "are read as minutes" in run("check", "s.toml", db=None).stdout
    (found,) = ask("check", "s.toml", db=None)["samples"]
    assert (found["unit"], found["sampled"][0]["p50"]) == ("1m", 120)
    assert found["left_out"] == [{"reason": "never ran", "rows": 1, "failures": 0, "first_row": 3}]


def test_an_error_cannot_drive_a_terminal():
    assert rows(f"{HEADER}A,B,1,no\x1b[2J\tway\n") == {"a->b": [(1000, "no [2J way")]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header"),
        (HEADER, "has no rows"),
        ("Title\nsrc,destination,duration,error\n", "row 2: no column is called 'source'.*'src'"),
        ("source,destination,duration,error,Error\n", "2 columns are called 'error'"),
        (f"{HEADER}\nA,B,,x\n", "none of its rows .* no duration: 1 .the first is row 3"),
        (f"{HEADER}A,B,1,\nA,B,-2,\n", "row 3: duration: '-2' is negative"),
        (f"{HEADER},,min,\nA,B,1,\n", "row 2: duration: 'min' is not a duration"),
        (f"{HEADER}A,B,1,5\nA,B,2,25\n", "row 2: duration: 1,5 could be .* decimal comma"),
        (f"{HEADER}A,B,1,0\nA,B,2,5\nA,B,3,7\n", "row 3: duration: 2,5 could be"),
        (f"{HEADER}A,B,3\nA,B,4,timeout\nA,B,1,5\n", "row 4: duration: 1,5 could be"),
        (f"{HEADER}A,B,1,undefined\nA,B,1,x\n", "row 2: error: 'undefined' could be a success"),
        (f"{HEADER}A,B,12:30,\n", "row 2: duration: '12:30' is not a duration"),
        (f"{HEADER}A,B,1700000000,\n", "row 2: .* limit of a year"),
        (f'{HEADER}A,B,"1,234",\n', "row 2: .*decimal mark or a thousands separator"),
        ("source;destination;duration;error\nA;B;1.234;\n", "row 2: .*decimal mark or"),
        (f"{HEADER}A,B,12,5,\n", "row 2: has 5 cells"),
        (f"{HEADER}A,B,1,HTTP 500, again\n", "row 2: has 5 cells"),
        (f"{HEADER}A,B,1,\nA,B\n", "row 3: has 2 of the header's 4 cells"),
        (f'{HEADER}A,B,1,\nA,B,1,"open\nA,B,1,\n', "row 3: .*a quote is left open"),
        (f"{HEADER}A,B,1,\nTotal,,1,\n", "row 3: source: 'Total' is no site"),
        ("source,destination,duration (us),error\nA,B,1,\n", "'us' is not one of the units"),
        (CLEAN.encode("utf-16"), "is not UTF-8"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_row_and_cause(content, message):
    with pytest.raises(BadInput, match=rf"s\.csv: .*{message}"):
        load(content)


def test_a_file_past_a_limit_is_refused_before_its_rows_are_read(monkeypatch):
    monkeypatch.setattr(csv_reader, "MAX_LINES", 5)
    assert rows(CLEAN) == ROWS
    with pytest.raises(BadInput, match="limit of 5 lines"):
        load(CLEAN + "not a row\n")
    monkeypatch.setattr(csv_reader, "MAX_BYTES", len(CLEAN) - 1)
    with pytest.raises(BadInput, match="larger than the limit"):
        load(CLEAN)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"samples": "nowhere.csv"}, "nowhere.csv: no such file"),
        ({"samples": "."}, "no such file"),
        ({"columns": {"error": "reason"}}, "grid.fts.columns: has no effect without samples"),
        ({"samples": "s.csv", "columns": {"source": "destination"}}, "the same column"),
        ({"samples": "s.csv", "samples_hash": "0123"}, "grid.fts.samples_hash: .* other rows"),
    ],
)
def test_keys_that_lead_to_no_samples_or_to_others_are_refused(keys, message):
    Path("s.csv").write_text(CLEAN)
    with pytest.raises(BadInput, match=message):
        load_scenario({"grid": {"fts": keys}})


def test_a_path_is_relative_to_the_file_that_gives_it():
    Path("base").mkdir()
    Path("base/s.csv").write_text(CLEAN)
    Path("base/base.toml").write_text('grid.fts.samples = "s.csv"')
    Path("s.csv").write_text(f"{HEADER}A,B,1,\n")
    extending = {"extends": "base/base.toml"}
    assert load_scenario(extending).samples[0].rows == 4
    assert load_scenario(extending, [("grid.fts.samples", "s.csv")]).samples[0].rows == 1
    assert load_scenario(extending, [("grid.fts.samples", "")]).samples == ()
