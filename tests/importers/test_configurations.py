"""Importing crabConfig.py and WMAgentConfig.py, which are read and never run."""

import tomllib
from pathlib import Path

import pytest
from support import HOUR, soak
from support.commands import ask, refusal

from gridfleet.scenario.loader import load_scenario

CRAB = """\
from CRABClient.UserUtilities import config
config = config()
config.General.requestName = 't'
config.Data.splitting = 'FileBased'
config.Data.unitsPerJob = 4
config.Data.totalUnits = 10
config.Site.storageSite = 'T2_US_MIT'
"""
AGENT = """\
from WMCore.Configuration import Configuration
config = Configuration()
config.component_("RetryManager")
config.RetryManager.section_("RetryManagerPoller")
config.RetryManager.RetryManagerPoller.pollInterval = 2 * 60
"""


def imported(text):
    """The report as one text, and the loaded scenario."""
    Path("c.py").write_text(text)
    report = ask("import", "c.py", "--force", db=None)
    return "\n".join(report["inferred"] + report["left_out"]), load_scenario("c.toml").scenario


def task(lines):
    return imported(CRAB + lines)[1].tasks[0]


def refused(text):
    Path("c.py").write_text(text)
    message = refusal("import", "c.py", db=None)
    assert not Path("c.toml").exists()
    return message


async def test_a_crab_task_runs_at_its_sites_and_stores_its_outputs_at_the_storage_site():
    imported(
        CRAB + "config.Site.whitelist = ['T2_DE_DESY']\n"
        "config.JobType.outputFiles = ['a.root', 'b.root']\n"
        "config.General.transferLogs = True\nconfig.Data.publication = False\n"
    )
    sites = tomllib.loads(Path("c.toml").read_text())["sites"]
    assert sites == [{"name": "T2_DE_DESY"}, {"name": "T2_US_MIT", "slots": 0}]
    run = await soak("c.toml")
    assert len(run.rows("node", to="DONE")) == 3
    assert len(run.rows("transfer", to="DONE")) == 9
    assert not run.rows("publication", to="PUBLISHED")


@pytest.mark.parametrize(
    ("lines", "jobs"),
    [
        ("N = 7\nconfig.Data.totalUnits = config.Data.unitsPerJob * N", 7),
        ("config.Data.totalUnits += 2 ** 5 // 3", 5),
        ("n, m = 3, 2\nconfig.Data.totalUnits = int(f'{n}{m:02d}')", 76),
        ("config.Data.totalUnits = int('%d%s' % (1, '{}{x}'.format(0, x=1)))", 26),
        (
            "n = 1\nif n > 2:\n n = 400\nelse:\n n = 40\nconfig.Data.totalUnits = n",
            10,
        ),
        ("data = config.section_('Data')\ndata.unitsPerJob = {'mc': 1}['mc']", 10),
        ("f = ['a'] * 4\nf.append('b')\nconfig.Data.userInputFiles = f", 2),
        ("config.Data.totalUnits = 0.5", 13),  # of the 100 files that are assumed
        ("config.Data.totalUnits = -1", 25),
        ("def unused():\n config.Data.totalUnits = 1", 3),
    ],
)
def test_the_number_of_jobs_follows_from_names_arithmetic_and_formatting(lines, jobs):
    assert task(lines).jobs == jobs


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        ("config.Data.unitsPerJob = int(sys.argv[1])", 8),
        ("n = len(open('f').readlines())\nconfig.Data.unitsPerJob = n", 9),
        ("for n in (1, 2):\n config.Data.unitsPerJob = n", 9),
        ("if os.getenv('X'):\n config.Data.unitsPerJob = 1", 9),
        ("def tune(c):\n c.Data.unitsPerJob = 1\ntune(config)", 9),
        ("def tune(data):\n data.unitsPerJob = 1\ntune(config.Data)", 9),
        ("import mine\nmine.tune(config.Data)", 9),
        ("setattr(config.Data, 'unitsPerJob', 1)", 8),
        ("config.Data.unitsPerJob = 9 ** 9 ** 9", 8),
        ("config.Data.unitsPerJob = len('x' * 10 ** 12)", 8),
        ("config.Data.unitsPerJob = len('%999999999d' % 1)", 8),
        ("config.Data.unitsPerJob = len('{0.__class__}'.format(1))", 8),
        ("config.Data.unitsPerJob = 1 / 0", 8),
    ],
)
def test_a_value_that_skipped_code_may_set_is_reported_with_its_line_and_key(lines, line):
    report, _ = imported(CRAB + lines)
    (message,) = (each for each in report.split("\n") if "Data.unitsPerJob cannot" in each)
    assert f"line {line}:" in message
    assert "--set tasks.t.jobs=" in message
    assert "jobs = 10 is assumed" in report
    assert load_scenario("c.toml", [("tasks.t.jobs", 5)]).scenario.tasks[0].jobs == 5


def test_a_list_that_skipped_code_may_change_is_not_taken_as_it_was():
    report, scenario = imported(
        CRAB + "sites = ['T2_A']\nconfig.Site.whitelist = sites\nsites.extend(more())"
    )
    assert "line 10: Site.whitelist cannot be worked out" in report
    assert not scenario.tasks[0].site_whitelist


def test_nothing_is_executed_and_each_skipped_statement_is_listed_without_its_values():
    report, _ = imported(
        CRAB + "open('made', 'w')\n__import__('os').mkdir('made')\nkey = login('hunter2')"
    )
    assert not Path("made").exists()
    assert all(f"skipped line {line}:" in report for line in (1, 8, 9, 10))
    assert "hunter2" not in report + Path("c.toml").read_text()


def test_automatic_splitting_gives_minutes_and_a_wall_limit_that_allows_them():
    _, scenario = imported(CRAB + "del config.Data.splitting\nconfig.Data.unitsPerJob = 2700")
    assert scenario.tasks[0].runtime.fixed == 45 * HOUR * 1000
    assert scenario.grid.wrapper.wall_limit == 46 * HOUR * 1000


async def test_an_assumed_runtime_fits_in_a_short_wall_limit():
    imported(CRAB + "config.JobType.maxJobRuntimeMin = 30")
    assert len((await soak("c.toml")).rows("node", to="DONE")) == 3


def test_a_pattern_gets_a_site_and_the_whitelist_wins_over_the_blacklist():
    found = task(
        "config.Site.whitelist = ['T2_US_*', 'T1_A']\nconfig.Site.blacklist = ['T1_A', 'B']"
    )
    assert (set(found.site_whitelist), found.site_blacklist) == ({"T2_US_Any", "T1_A"}, ("B",))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("print 'x'", "c.py: line 8: is not Python 3"),
        ("config.Data.splitting = 'Filebase'", "did you mean 'FileBased'"),
        ("config.Data.unitsPerJob = '4'", "line 8: Data.unitsPerJob must be a number"),
        ("config.Data.unitsPerJob = 0", "line 8: Data.unitsPerJob must be 1 or more"),
        ("config.Data.splitting = 'Automatic'", "line 5: Data.unitsPerJob is minutes"),
        ("config.Data.totalUnits = 10 ** 12", "past the limit of 1,000,000"),
        ("x = " + "1+" * 150 + "1", "line 8: is nested more deeply"),
        ("x = " + "-" * 100_000 + "1", "nested too deeply"),
        ("x = 'x' * 99_999\n" + "y = x\n" * 60, "steps"),
        ("#" * 1_000_000, "limit of 1 MB"),
    ],
    ids=range(10),
)
def test_a_bad_configuration_is_refused_with_its_line_and_cause(lines, words):
    assert words in refused(CRAB + lines)


@pytest.mark.parametrize(
    ("algorithm", "waits"),
    [
        ("DefaultRetryAlgo", [30, 30, 30]),
        ("LinearAlgo", [0, 30, 60]),
        ("SquaredAlgo", [0, 30, 120]),
        ("ExponentialAlgo", [1, 30, 900]),
        ("ProcessingAlgo", [0, 0, 0]),
    ],
)
def test_an_agents_algorithm_gives_wmcores_waits(algorithm, waits):
    _, scenario = imported(
        f"{AGENT}times = {{'create': 1, 'job': 30}}\n"
        f"config.RetryManager.plugins = {{'default': 'PauseAlgo', 'Processing': '{algorithm}'}}\n"
        f"config.RetryManager.{algorithm}.default.coolOffTime = times"
    )
    assert [scenario.retry.node.nominal_wait(n) / 1000 for n in (1, 2, 3)] == waits


def test_an_agents_polls_and_timeouts_replace_the_presets_and_the_rest_is_reported():
    report, scenario = imported(
        AGENT + "config.ErrorHandler.pollInterval = 30\n"
        "config.JobStatusLite.stateTimeouts = {'Pending': 3600}\n"
        "config.JobSubmitter.JobSubmitterPoller.pollInterval = poll()\n"
        "config.JobTracker.JobTrackerPoller.pollInterval = 5\n"
    )
    daemons, condor = scenario.daemons, scenario.grid.condor
    assert (daemons.dagman.interval, daemons.post_job.interval) == (120_000, 30_000)
    assert condor.idle_timeout == 3_600_000
    assert tomllib.loads(Path("c.toml").read_text())["grid"]["condor"]["running_timeout"] == "never"
    assert daemons.submitd == load_scenario("wmagent").scenario.daemons.submitd
    for words in ("line 8: JobSubmitter", "--set daemons.submitd.interval=", "JobTrackerPoller"):
        assert words in report
    assert "--set retry.node.max_attempts=" in report


def test_max_retries_leaves_out_the_first_attempt():
    _, scenario = imported(AGENT + "config.ErrorHandler.maxRetries = {'default': 5, 'Cleanup': 0}")
    assert scenario.retry.node.max_attempts == 6
    assert scenario.daemons.post_job.max_attempts_by_type["Cleanup"] == 1


def test_crabs_and_an_agents_policies_are_not_mixed():
    Path("a.py").write_text(AGENT)
    Path("c.py").write_text(CRAB)
    assert "apart" in refusal("import", "a.py", "c.py", db=None)
