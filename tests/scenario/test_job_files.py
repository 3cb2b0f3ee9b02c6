"""CRS job description files, alone or in a scenario."""

import textwrap
from pathlib import Path

import pytest
from support import soak
from support.commands import ask

from gridfleet.common.errors import BadInput
from gridfleet.scenario.loader import load_scenario

JDF = """\
# reconstruct one file
[main]
name = reco
num_inputs = 2
num_outputs = 1
queue = high
max_tries = 5
auto_remove = true
on_complete = touch ran ; echo 100% #done

[exec-0]
exec = /usr/bin/touch
args = ran $HOME

[input-0]
type = HPSS
path = /raw/2024
name = a.daq

[input-1]
type = NFS
path = /calib
name = b.db

[output-0]
type = HPSS
path = /reco
name = a.root
"""


def save(text, name="r.jdf"):
    Path(name).write_bytes(text.encode())
    return name


def job(text):
    (only,) = load_scenario(save(text)).scenario.jobs
    return only


def test_a_job_file_soaks_with_no_scenario_and_its_commands_never_run():
    summary = ask("soak", save(JDF), db=None)
    assert summary["states"]["job"] == {"DONE": 1}
    assert len(summary["notices"]) == 1
    assert not Path("ran").exists()


def test_each_key_is_carried_over():
    spec = job(JDF)
    assert (spec.name, spec.queue, spec.max_tries, spec.auto_remove) == ("reco", "high", 5, True)
    assert [(file.type, file.path) for file in spec.inputs] == [
        ("HPSS", "/raw/2024/a.daq"),
        ("NFS", "/calib/b.db"),
    ]
    assert spec.commands == {
        "exec-0": "/usr/bin/touch ran $HOME",
        "on_complete": "touch ran ; echo 100% #done",
    }


async def test_only_the_hpss_input_is_staged():
    run = await soak(save(JDF))
    assert {row.id for row in run.rows("input_file", to="REQUESTED")} == {"reco/in1"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + JDF.replace("\n", "\r\n"),
        JDF.replace(" = ", ": "),
        textwrap.indent(JDF, "    "),
        JDF.replace("max_tries", "\tMax_Tries"),
        JDF.replace("[input-0]", "[ INPUT-0 ]").replace("HPSS", "hpss"),
        JDF.replace("name = a.daq", "file = a.daq").replace("NFS", "UNIX"),
        JDF.replace("= true", "= Yes  # tidy up").replace("= high", '= "high"'),
        JDF.replace("/calib", "/calib/"),
        JDF.replace("= 5", "= 5 #tries").replace("[input-1]", "[input-1] # not [input-2]"),
        "\n\n".join(reversed(JDF.split("\n\n"))),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_job(text):
    assert job(text) == job(JDF)


@pytest.mark.parametrize(
    ("written", "name", "told"),
    [
        ("run #1.daq", "run #1.daq", False),
        ("run ;1.daq", "run ;1.daq", False),
        ("#1.daq", "#1.daq", False),
        ('"run # 1.daq"  # in quotes', "run # 1.daq", False),
        ("run #1.daq  # the first", "run #1.daq", True),
    ],
)
def test_a_name_keeps_its_hash_sign_and_a_notice_names_one_that_is_cut(written, name, told):
    loaded = load_scenario(save(JDF.replace("a.daq", written)))
    assert loaded.scenario.jobs[0].inputs[0].path == f"/raw/2024/{name}"
    assert ("the comment after [input-0] name" in loaded.notices[0]) == told


@pytest.mark.parametrize("name", ["reco", "P16id_st_physics_1234.001", "reco.txt"])
def test_a_job_file_needs_no_extension(name):
    assert load_scenario(save(JDF, name)).scenario.jobs == (job(JDF),)


def test_other_files_with_no_extension_are_read_as_what_they_are():
    request = '{"RequestType": "ReReco", "InputDataset": "/A/B/RAW"}'
    assert load_scenario(save(request, "plain")).scenario.requests[0].input_dataset == "/A/B/RAW"
    assert load_scenario(save("[[jobs]]\ncount = 3", "plain")).scenario.jobs[0].count == 3


def test_the_scenario_and_set_override_the_file():
    entry = {"file": save(JDF), "count": 3, "max_tries": 1}
    loaded = load_scenario({"jobs": [entry]}, [("jobs.reco.runtime", "5m")])
    (spec,) = loaded.scenario.jobs
    assert (spec.count, spec.max_tries, spec.runtime.fixed, spec.queue) == (3, 1, 300_000, "high")
    assert "runtime" not in loaded.notices[0]


def test_an_undeclared_queue_gives_way_to_the_default_with_a_notice():
    loaded = load_scenario({"jobs": [{"file": save(JDF)}], "queues": [{"name": "low"}]})
    assert loaded.scenario.jobs[0].queue == "default"
    assert "'high' is not declared" in loaded.notices[0]


def test_jobs_without_a_name_are_called_after_their_file_and_named_ones_are_unique():
    twice = {"jobs": [{"file": "r.jdf"}] * 2}
    save(JDF.replace("name = reco\n", ""))
    assert [each.name for each in load_scenario(twice).scenario.jobs] == ["r", "r-2"]
    save(JDF)
    with pytest.raises(BadInput, match="two entries have this name"):
        load_scenario(twice)


def test_a_key_that_crs_is_not_known_to_have_is_listed_as_ignored():
    loaded = load_scenario(save(JDF.replace("[main]", "[main]\nnotify = me")))
    assert "[main] notify" in loaded.notices[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (JDF, "", "[main]: is missing"),
        ("[main]\n", "", "no section headers"),
        ("num_inputs = 2", "num_inputs = 3", "[main] num_inputs: is 3"),
        ("num_outputs = 1", "num_outputs = -1", "[main] num_outputs"),
        ("num_outputs = 1\n", "", "[main] num_outputs: is required"),
        ("[input-1]", "[input-2]", "[input-1]: is missing"),
        ("[input-1]", "[input-0]", "already exists"),
        ("[input-1]", "[inptu-1]", "unknown section"),
        ("max_tries", "max_trys", "did you mean 'max_tries'"),
        ("= true", "= perhaps", "[main] auto_remove"),
        ("= high", "= high\n   low", "[main] queue: runs on"),
        ("NFS", "tape", "[input-1] type"),
        ("path = /reco\n", "", "[output-0] path: is required"),
        ("exec = /usr/bin/touch\n", "", "[exec-0] exec: is required"),
        pytest.param("# reconstruct", "#" * 1_000_001, "limit of 1 MB", id="large"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_job_file_is_refused_with_its_section_and_key(old, new, message):
    with pytest.raises(BadInput) as refusal:
        job(JDF.replace(old, new))
    assert str(refusal.value).startswith("r.jdf: ")
    assert message in str(refusal.value)
