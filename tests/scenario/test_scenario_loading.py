"""Scenario files: their tables, `extends`, `--set`, and what is refused."""

import tomllib
from pathlib import Path

import pytest
from support import soak
from support.commands import run

import gridfleet
from gridfleet.common.errors import BadInput
from gridfleet.common.units import DAY, HOUR
from gridfleet.scenario.loader import load_scenario
from gridfleet.scenario.tables import read_value

EXAMPLE = """\
extends = "demo"
seed = 1
until = "35d"
speed = 720
expect = [
    "transfer.FAILED.share < 0.1%",
    "transfer[destination=T2_US_MIT].latency.p95 < 8h",
    "daemon.restarts == 0",
]

[[sites]]
name = "T2_US_MIT"
slots = 200

[[requests]]
name = "mc-a"
events = 100000
events_per_job = 1000
time_per_event = "10s"
team = "mc"
site_whitelist = ["T2_US_MIT"]

[[tasks]]
name = "analysis"
jobs = 500
runtime = "2h"
outputs_per_job = 1
destination = "T2_US_MIT"

[[jobs]]
count = 10

[[transfers]]
name = "load"
rate = "200/h"
for = "30d"
destination = "T2_US_MIT"

[[transfers]]
name = "old"
state = "RETRY"
attempt = 2
age = "121m"

[retry.transfer]
cooloff = "2h"
backoff = "fixed"
max_attempts = 3

[daemons.fts_monitor]
timeout = "6h"

[grid.fts]
duration = "10m"
failure_rate = 0.05
slots_per_link = 130

[[links]]
source = "*"
destination = "T2_US_MIT"
failure_rate = 0.2

[[faults]]
name = "mit"
kind = "outage"
target = "T2_US_MIT"
at = "10d"
duration = "8h"
effect = "fail"
affects = ["storage"]

[[actions]]
at = "10h"
request = "mc-a"
status = "aborted"
"""
HEAD, *TABLES, ACTION = EXAMPLE.split("\n\n")


def load(text, *changes, name="s.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    pairs = [change.split("=", 1) for change in changes]
    return load_scenario(name, [(key, read_value(value)) for key, value in pairs]).scenario


@pytest.mark.parametrize(
    "text",
    ["", HEAD, *TABLES, f"{TABLES[1]}\n{ACTION}", EXAMPLE],
    ids=lambda text: text.partition("\n")[0],
)
async def test_each_table_is_a_scenario_alone_and_so_are_all_together(text):
    async with gridfleet.load(tomllib.loads(text)) as fleet:
        assert (await fleet.soak("10m")).violations == []


def test_the_examples_values_arrive_in_their_units():
    scenario = load(EXAMPLE)
    assert (scenario.until, scenario.retry.transfer.cooloff) == (35 * DAY, 2 * HOUR)
    assert scenario.farm["T2_US_MIT"] == 200
    assert scenario.link("T1_US_FNAL", "T2_US_MIT").failure_rate == 0.2


def test_sites_that_are_only_named_exist_with_default_capacity():
    assert load('[[jobs]]\nsite_whitelist = ["T2_A"]').farm == {"T2_A": 100}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace("[[sites]]", "[[Sites]]").replace("max_attempts", "Max-Attempts"),
        EXAMPLE.replace('"2h"', '"2 Hours"').replace('"RETRY"', '"retry"').replace("0.05", '"5%"'),
        EXAMPLE.replace('["T2_US_MIT"]', '"t2_us_mit"').replace("[[tasks]]", "[tasks]"),
    ],
    ids=["windows", "keys", "values", "lists"],
)
def test_a_scenario_as_people_save_it_is_the_same(text):
    assert load(text) == load(EXAMPLE)


def test_extends_merges_entries_by_name_and_appends_the_rest():
    load(
        'seed = 5\n[[jobs]]\nname = "a"\ncount = 2\ncores = 4\nsite_whitelist = ["X", "Y"]\n'
        '[[jobs]]\n[retry.node]\nmax_attempts = 9\ncooloff = "1h"',
        name="base.toml",
    )
    scenario = load(
        'extends = "base.toml"\n[[jobs]]\nname = "a"\ncount = 3\nsite_whitelist = ["Y"]\n'
        '[[jobs]]\n[retry.node]\ncooloff = "2h"'
    )
    assert [job.name for job in scenario.jobs] == ["a", "job", "job-2"]
    first, policy = scenario.jobs[0], scenario.retry.node
    assert (first.count, first.cores, first.site_whitelist) == (3, 4, ("Y",))
    assert (scenario.seed, policy.max_attempts, policy.cooloff) == (5, 9, 2 * HOUR)


def test_later_parents_win_and_each_is_found_beside_its_child():
    load('seed = 2\nuntil = "1d"', name="sub/a.toml")
    load("seed = 3", name="sub/b.toml")
    scenario = load('extends = ["a.toml", "b.toml"]', name="sub/c.toml")
    assert (scenario.seed, scenario.until) == (3, DAY)


def test_a_file_that_two_parents_extend_counts_once():
    load("[[jobs]]\ncount = 2\n[grid.fts]\nfailure_rate = 0.1", name="base.toml")
    load('extends = "base.toml"\n[grid.fts]\nfailure_rate = 0.2', name="a.toml")
    load('extends = "base.toml"\nseed = 4', name="b.toml")
    scenario = load('extends = ["a.toml", "b.toml"]')
    assert (len(scenario.jobs), scenario.grid.fts.failure_rate, scenario.seed) == (1, 0.2, 4)


def test_a_file_may_extend_the_bundled_scenario_of_its_own_name():
    assert load('extends = "demo"', name="demo.toml") == load('extends = "demo"')


def test_set_takes_toml_or_text_and_addresses_entries_by_name_or_place():
    scenario = load(
        "\n".join(TABLES),
        "faults.mit.duration=3h",
        "links.1.failure_rate=0.5",
        'tasks.analysis.runtime={ lognormal = { median = "1h" } }',
        "tasks.analysis.runtime.lognormal.sigma=2",
        "jobs.job.count=7",
        "bus.enabled=false",
    )
    assert (scenario.faults[0].duration.fixed, scenario.links[0].failure_rate) == (3 * HOUR, 0.5)
    lognormal = scenario.tasks[0].runtime.lognormal
    assert (lognormal.median, lognormal.sigma) == (HOUR, 2)
    assert (scenario.jobs[0].count, scenario.bus.enabled) == (7, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("retry.transfer.coolof=1h", "--set: retry.transfer.coolof: unknown key; did you mean"),
        ("faults.mti.at=1h", "--set: faults.mti: no such entry; did you mean 'mit'"),
        ("faults.mit=1", "name one of this entry's keys"),
        ("retry.transfer.cooloff=2", "--set: retry.transfer.cooloff: 2 has no unit"),
        ("seed.x=1", "--set: seed"),
        ("jobs=3", "--set: jobs: expected a list"),
        ("jobs.job.file=absent.jdf", "absent.jdf: no such file"),
    ],
)
def test_a_bad_set_is_refused_by_key(change, message):
    with pytest.raises(BadInput) as refusal:
        load("\n".join(TABLES), change)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[retry.node]\ncoolof = "1h"', "retry.node.coolof: unknown key; did you mean 'cooloff'"),
        ("[daemons.submtd]", "daemons.submtd: unknown key; did you mean 'submitd'"),
        ('[retry.node]\ncooloff = "2GB"', "retry.node.cooloff: '2GB' has the unknown unit"),
        ("[retry.node]\ncooloff = 7200", "retry.node.cooloff: 7200 has no unit"),
        ("[retry.node]\ncooloff = 2h", "go in quotes"),
        ("[retry.transfer]\n[retry.transfer]", "under one heading"),
        ("seed =\N{NO-BREAK SPACE}1", "no-break spaces"),
        ('[[jobs]]\nname = "j"\ncount = -1', "jobs.j.count: must be greater than or equal to 0"),
        ('[[sites]]\nname = "T2_A"\n[[tasks]]\ndestination = "T2_B"', "unknown site 'T2_B'"),
        ('[[jobs]]\nname = "j"\n[[jobs]]\nname = "j"', "jobs.j: two entries have this name"),
        ('extends = "loop.toml"', "a cycle: s.toml -> loop.toml -> s.toml"),
        ('extends = "absent.toml"', "extends: absent.toml: no such file"),
        ('extends = "dmeo"', "did you mean 'demo'"),
        ('[[requests]]\nfile = "absent.json"', "requests.file: absent.json: no such file"),
        ('expect = ["transfer.latncy.p95 < 1h"]', "expect: "),
        ("[[transfers]]\ncount = 1_000_000_000", "past the limit"),
        pytest.param("seed = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_bad_input_names_file_and_key_and_leaves_no_database(text, message):
    Path("s.toml").write_text(text, encoding="utf-8")
    Path("loop.toml").write_text('extends = "s.toml"')
    said = run("soak", "s.toml", status=2).stderr
    assert said.startswith("gridfleet: s.toml: ")
    assert message in said
    assert sorted(path.name for path in Path().iterdir()) == ["loop.toml", "s.toml"]


def test_a_missing_scenario_and_one_that_is_not_utf_8_are_refused():
    assert "absent.toml: no such file" in run("soak", "absent.toml", status=2).stderr
    Path("s.toml").write_text("seed = 1", encoding="utf-16")
    assert "save it as UTF-8" in run("soak", "s.toml", status=2).stderr


@pytest.mark.parametrize("key", ["lumis_per_job", "files_per_job"])
async def test_a_job_size_without_its_splitting_algorithm_is_refused(key):
    work = {"datasets": [{"name": "d"}], "requests": [{"input_dataset": "d", key: 2}]}
    with pytest.raises(gridfleet.BadInput, match=f"{key}: needs input, and splitting"):
        async with gridfleet.load(work):
            pass


async def test_setting_one_weight_of_a_mix_keeps_the_others():
    changes = {"grid.fts.failure_rate": 1, "grid.fts.errors.permission denied": 5}
    run = await soak({"transfers": [{"count": 400}]}, changes | {"retry.transfer.max_attempts": 1})
    assert run.reasons("transfer", "FAILED")["permission denied"] == pytest.approx(200, abs=40)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"grid.fts.duration.lognormal.sigma": 0.1}, "median: is required"),
        ({"links": [{}], "links.1.errors.boom": 1}, "set it as a whole"),
        ({"transfers.t.rate": "1/h", "transfers.t.for": "1M"}, "minutes or months"),
        ({"transfers.t.rate": "1/h", "transfers.t.for": "0s"}, "ends before it begins"),
        ({"grid.fts.throughput": "1Gb"}, "bits or bytes"),
        ({"retry.transfer.overrides": [{"error": "file_timeout", "cooloff": "1h"}]}, "retry_time"),
        ({"retry.node.overrides": [{"error": "50664", "max_attempts": 5}]}, "never retried"),
        ({"faults": [{"kind": "poison", "target": "t/7"}]}, "no transfer is called"),
        ({"faults": [{"kind": "poison", "entity": "job", "target": "t"}]}, "no job is called"),
        ({"tasks": [{"state": "RUNNING", "release_every": "1h"}]}, "only for nodes that start"),
        ({"jobs": [{"count": 101, "state": "RUNNING"}]}, "101 jobs start in a slot, and there"),
        (
            {"tasks": [{"at": "5h"}], "actions": [{"at": "1h", "task": "task", "command": "kill"}]},
            "arrives only at 5h",
        ),
    ],
)
async def test_what_would_be_misread_or_ignored_is_refused(changes, complaint):
    with pytest.raises(gridfleet.BadInput, match=complaint):
        await soak({"transfers": [{"name": "t"}]}, changes)


def with_policy(scenario, names, *changes):
    Path("s.toml").write_text(f"transfers = [{{}}]\n{scenario}")
    return load_scenario("s.toml", [*changes, ("extends", names)])


def test_a_policy_that_set_names_overrides_the_scenario_and_other_changes_override_it():
    Path("p.toml").write_text('retry.transfer = { cooloff = "5h", max_attempts = 9 }')
    own = 'retry.transfer = { cooloff = "1h", backoff = "linear" }'
    loaded = with_policy(own, "p.toml", ("retry.transfer.max_attempts", 4))
    policy = loaded.scenario.retry.transfer
    assert (policy.cooloff, policy.backoff, policy.max_attempts) == (5 * HOUR, "linear", 4)
    assert loaded.notices[-1].endswith("leaves the scenario's own retry.transfer.backoff")


@pytest.mark.parametrize("names", ["crab-today", "aso-2015", "p.toml", ["wmagent", "dirac-9"]])
def test_a_preset_that_set_names_leaves_nothing_of_the_scenarios_preset(names):
    Path("p.toml").write_text('extends = "crab-today"')
    assert with_policy('extends = "aso-2015"', names) == with_policy("", names)


def test_a_policy_without_a_preset_keeps_the_scenarios_preset():
    Path("p.toml").write_text("retry.transfer.max_attempts = 9")
    policy = with_policy('extends = "crab-today"', "p.toml").scenario.retry.transfer
    assert (policy.cooloff, policy.max_attempts) == (600_000, 9)


def test_a_policy_that_the_scenario_already_extends_is_refused_but_the_scenario_is_not():
    Path("p.toml").write_text("retry.transfer.max_attempts = 9")
    with pytest.raises(BadInput, match=r"already extends p\.toml"):
        with_policy('extends = "p.toml"', "p.toml")
    assert with_policy('extends = "p.toml"', "s.toml") == load_scenario("s.toml")
