"""`gridfleet job`."""

from pathlib import Path

import pytest
from support.commands import ask, contents, init, refusal, run


def save(main="name = reco"):
    Path("r.jdf").write_text(
        f"[main]\nnum_inputs = 1\nnum_outputs = 1\n{main}\n"
        "[exec-0]\nexec = /bin/reco\nargs = [red]x[/blue]\n"
        "[input-0]\ntype = HPSS\npath = /raw\nname = a.daq\n"
        "[output-0]\ntype = NFS\npath = /out\nname = a.root\n"
    )
    return "r.jdf"


def resume():
    run("soak", "--resume")


def listed(*options):
    return [(job["id"], job["state"]) for job in ask("job", "list", *options)]


def test_a_created_job_waits_until_it_is_submitted():
    init()
    (made,) = ask("job", "create", save())["jobs"]
    assert (made["id"], made["number"], made["state"]) == ("reco", 1, "CREATED")
    run("daemon", "submitd", "--once", "--advance", "1h")
    assert listed() == [("reco", "CREATED")]
    assert ask("job", "submit", 1)["state"] == "QUEUED"
    resume()
    assert listed() == [("reco", "DONE")]


def test_show_has_the_files_the_commands_and_the_dirac_log():
    init()
    assert "reco (number 1) is QUEUED" in run("job", "insert", save()).stdout
    resume()
    shown = ask("job", "show", "reco")
    assert [(f["path"], f["state"]) for f in shown["inputs"]] == [("/raw/a.daq", "DONE")]
    assert [f["state"] for f in shown["outputs"]] == ["DONE"]
    first, last = shown["log"][0], shown["log"][-1]
    assert (first["status"], first["source"]) == ("Received", "submitd")
    assert (last["status"], last["minor_status"]) == ("Done", "Execution Complete")
    assert last["source"] == "JobWrapper"
    text = run("job", "show", 1).stdout
    assert "/bin/reco [red]x[/blue]" in text
    assert "Execution Complete" in text


def test_a_killed_job_is_reset_and_runs_again():
    init('[[jobs]]\nname = "j"\nstate = "RUNNING"')
    states = [ask("job", verb, "j")["state"] for verb in ("kill", "reset", "submit")]
    assert states == ["KILLED", "CREATED", "QUEUED"]
    resume()
    shown = ask("job", "show", "j")
    assert (shown["state"], shown["attempt"]) == ("DONE", 2)


def test_a_removed_job_frees_its_name_and_keeps_its_history():
    init()
    run("job", "insert", save("name = reco\nauto_remove = yes"))
    resume()
    assert (listed(), listed("--all")) == ([], [("reco", "DONE")])
    run("job", "create", save("name = reco\nqueue = other"))
    assert listed() == [("reco~2", "CREATED")]
    assert "a current job is called 'reco'" in refusal("job", "create", "r.jdf")
    assert ask("job", "show", "reco")["queue"] == "other"
    assert ask("job", "kill", "reco")["id"] == "reco~2"
    assert ask("job", "show", 1)["state"] == "DONE"
    assert ask("history", "job", "reco")[-1]["to_state"] == "DONE"


def test_unnamed_jobs_get_ids_of_their_own_and_list_selects_by_state():
    init()
    run("job", "create", save(""))
    run("job", "insert", "r.jdf", "--set", "count=2")
    assert listed("-s", "queued") == [("r-2/1", "QUEUED"), ("r-2/2", "QUEUED")]
    assert listed("--state", "CREATED,DONE") == [("r", "CREATED")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("submit", "reco"), "it is QUEUED, and must be CREATED"),
        (("reset", "reco"), "must be HELD or ERROR or KILLED"),
        (("kill", "99"), "no job '99'"),
        (("insert", "r.jdf"), "a current job is called 'reco'"),
        (("insert", "r.jdf", "--name", "later"), "a current job is called 'later'"),
        (("insert", "r.jdf", "--set", "runtme=1h"), "did you mean 'runtime'"),
        (("insert", "r.jdf", "--set", "runtime=5"), "has no unit"),
        (("insert", "s.toml"), "s.toml: is not a valid job description file"),
        (("list", "-s", "QUED"), "did you mean 'QUEUED'"),
    ],
)
@pytest.mark.mostly_campaign
def test_a_refused_command_says_why_and_changes_nothing(arguments, message):
    save()
    init('[[jobs]]\nname = "reco"\nstate = "QUEUED"\n[[jobs]]\nname = "later"\nat = "1d"')
    assert message in refusal("job", *arguments)


def test_reading_changes_nothing_though_reports_are_due():
    init('[[jobs]]\nstate = "RUNNING"\n[[faults]]\ntarget = "diracx"')
    run("daemon", "retry_manager", "--once", "--advance", "2h")
    before = contents()
    run("job", "list")
    run("job", "show", 1)
    assert contents() == before
