"""The report: all that is known of a run or a sweep, as one page that loads nothing."""

from pathlib import Path

from gridfleet.run.database import open_record
from gridfleet.sweep import results
from gridfleet.web.pages.rendering import about_run, about_settings, about_sweep, render
from gridfleet.web.pages.studies import STUDIES, Moment, Result, snapshot


def render_report(database: Path) -> str:
    if results.is_sweep(database):
        sweep = about_sweep(results.read(database))
        return render("sweep.html", served=False, database=database, **sweep)
    with open_record(database) as original, snapshot(original) as record:
        moment = Moment.of(record)
        found = {name: Result(moment, study(record)) for name, study in STUDIES.items()}
        about = about_run(record) | about_settings(record)
        return render("report.html", served=False, moment=moment, **about, **found)
