"""The report: all that is known of a run or a sweep, as one page that loads nothing."""

from pathlib import Path

from gridfleet.run.database import open_run
from gridfleet.sweep import results
from gridfleet.web.pages.analyses import STUDIES, Result, RunVersion, snapshot
from gridfleet.web.pages.rendering import about_run, about_settings, about_sweep, render


def render_report(database: Path) -> str:
    if results.is_sweep(database):
        sweep = about_sweep(results.read(database))
        return render("sweep.html", served=False, database=database, **sweep)
    with open_run(database) as original, snapshot(original) as run_db:
        moment = RunVersion.of(run_db)
        found = {name: Result(moment, study(run_db)) for name, study in STUDIES.items()}
        about = about_run(run_db) | about_settings(run_db)
        return render("report.html", served=False, moment=moment, **about, **found)
