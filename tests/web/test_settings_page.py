"""The settings of work that comes from a trace show what the trace holds."""

from pathlib import Path

from support.commands import init
from support.html import visitor

FILES = """\
time,source,destination,size
0,A,B,1GB
60,C,D,2GB
120,C,D,4GB
"""


def shown(trace, address="settings", **scenario):
    Path("t.csv").write_text(trace)
    init(scenario)
    return visitor()(address)


def test_a_trace_of_transfers_shows_each_link_and_not_the_first_as_the_route():
    plain = {"name": "plain", "source": "A", "destination": "D", "size": "5GB"}
    page = shown(FILES, transfers=[{"name": "files", "trace": "t.csv"}, plain])
    assert page.row("files") | {"trace": ""} == {
        "name": "files",
        "count": "3",
        "source": "from the trace",
        "destination": "from the trace",
        "size": "from the trace, or else 1GB",
        "trace": "",
    }
    assert plain.items() <= page.row("plain").items()
    assert ["C", "D", "2", "1m", "2m", "3GB", "4GB"] in page.rows
    assert ["A", "B", "1", "0s", "0s", "1GB", "1GB"] in page.rows


def test_a_key_is_shown_where_rows_leave_it_to_the_entry():
    entry = {"name": "files", "trace": "t.csv", "source": "A", "destination": "B", "size": "2GB"}
    page = shown("time,destination\n0,C\n60,\n", transfers=[entry | {"at": "1h", "count": 1}])
    row = page.row("files")
    assert (row["source"], row["size"]) == ("A", "2GB")
    assert row["destination"] == "from the trace, or else B"
    assert ["A", "B", "1", "1h1m", "1h1m", "-", "-"] in page.rows
    assert "2 rows, of which the run takes the first 1" in page.text("settings")


def test_a_trace_of_jobs_shows_each_site_and_not_the_entrys_runtime():
    entry = {"name": "reco", "trace": "t.csv", "runtime": "9h", "cores": 8}
    trace = "time,site,cpus,runtime\n0,A,4,600\n60,,4,1200\n"
    page = shown(trace, jobs=[entry | {"columns": {"cores": "cpus"}}])
    row = page.row("reco")
    assert (row["runtime"], row["cores"]) == ("from the trace", "from the trace, or else 8")
    assert row["columns"] == "{cores = cpus}"
    assert ["A", "1", "0s", "0s", "10m", "10m"] in page.rows
    assert ["any", "1", "1m", "1m", "20m", "20m"] in page.rows


def test_search_finds_an_entry_by_a_site_that_only_its_trace_names():
    trace = FILES.replace("D", "T2_Far")
    page = shown(trace, "find?id=T2_Far", transfers=[{"name": "files", "trace": "t.csv"}])
    assert ["C", "T2_Far", "2"] in [row[:3] for row in page.rows]
