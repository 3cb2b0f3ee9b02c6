"""Rendering the pages and the HTML report from their templates."""

import base64
import hashlib
import json
import re
import shlex
from dataclasses import asdict
from functools import cache
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from gridfleet.analysis import summary_text
from gridfleet.analysis.progress import Column
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.analysis.why import wording as why_wording
from gridfleet.common.formatting import (
    counted,
    in_points,
    number,
    percent,
    plural,
    seconds,
    timestamp,
)
from gridfleet.common.redaction import redact
from gridfleet.common.states import MACHINES, STATES
from gridfleet.common.units import NEVER, show_duration
from gridfleet.run.database import open_run
from gridfleet.scenario.expectations import Expectation
from gridfleet.sweep import results
from gridfleet.sweep.aggregate import Sweep, show_difference, show_value
from gridfleet.sweep.answer import answer as sweep_answer
from gridfleet.tune import results as tune_results
from gridfleet.tune import wording
from gridfleet.tune.answer import Answer
from gridfleet.web.pages import colours, plots, settings, sweeps, tuning, verdict
from gridfleet.web.pages.analyses import ANALYSES, AnalysisResult, RunVersion

ASSETS = {
    "plotly.js": ("plotly", "package_data/plotly.min.js"),
    "plots.js": ("gridfleet.web", "static/plots.js"),
    "pages.js": ("gridfleet.web", "static/pages.js"),
    "print.js": ("gridfleet.web", "static/print.js"),
    "pages.css": ("gridfleet.web", "static/pages.css"),
}
SCRIPTS = [name for name in ASSETS if name.endswith(".js")]

CONTENT_POLICY = (
    "default-src 'none'; base-uri 'none'; img-src data: blob:; style-src 'unsafe-inline'"
)
"""Under this policy, a browser loads nothing from anywhere. Plotly styles its plots inline."""

_IN_BACKTICKS = re.compile(r"(?<![\w`])`([^`].*?)`(?![\w`])")


@cache
def asset(name: str) -> str:
    package, path = ASSETS[name]
    return (files(package) / path).read_text(encoding="utf-8")


@cache
def fingerprint(name: str) -> str:
    return base64.b64encode(hashlib.sha256(asset(name).encode()).digest()).decode()


def address(page: str, /, **parameters: object) -> str:
    """Relative, so that pages work behind a proxy. A name goes in the query: it may hold `/..`."""
    query = urlencode({key: value for key, value in parameters.items() if value is not None})
    return f"{page}?{query}" if query else page


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def render_report(database: Path) -> str:
    """All that is known of a run, a sweep or a tuning, as one page that loads nothing."""
    if results.is_sweep(database):
        template, context = results_page(database)
        return render(template, served=False, database=database, **context)
    with open_run(database) as original, original.snapshot() as run_db:
        version = RunVersion.of(run_db)
        found = {
            name: AnalysisResult(version, analyse(run_db)) for name, analyse in ANALYSES.items()
        }
        context = run_context(run_db) | settings_context(run_db)
        return render("report.html", served=False, run=version, **context, **found)


def run_context(run_db: RunDatabase) -> dict[str, Any]:
    return {"name": run_db.meta("name"), "scenario": run_db.scenario, "database": run_db.path}


def settings_context(run_db: RunDatabase) -> dict[str, Any]:
    return {
        "settings": settings.settings(run_db.scenario),
        "lists": list(settings.entries(run_db.scenario)),
        "changes": [(each.at, each.key, json.dumps(each.value)) for each in run_db.changes],
        "plugins": [(each.name, each.sha256) for each in run_db.scenario.plugins],
    }


def results_page(database: Path) -> tuple[str, dict[str, Any]]:
    """The template for a results file, and what it shows."""
    if tune_results.is_tuning(database):
        return "tune.html", _tuning_context(tune_results.read(database))
    return "sweep.html", _sweep_context(results.read(database))


def _tuning_context(answer: Answer) -> dict[str, Any]:
    drawn = tuning.draw(answer)
    return {"name": answer.plan.name, "answer": answer, "wording": wording, "plots": drawn}


def _sweep_context(sweep: Sweep) -> dict[str, Any]:
    found = sweep_answer(sweep)
    return {
        "name": sweep.plan.name,
        "sweep": sweep,
        "answer": found,
        "plots": list(sweeps.draw(sweep, found)),
    }


def _breakable(key: str) -> Markup:
    """A dotted key that may wrap after each dot."""
    return Markup(".<wbr>").join(key.split("."))


def _prose(text: object) -> Markup:
    """A sentence with what it has in backticks as code. All of it is escaped."""
    parts = _IN_BACKTICKS.split(redact(str(text)))
    code = Markup('<code class="verbatim">{}</code>')
    return Markup().join(code.format(part) if n % 2 else part for n, part in enumerate(parts))


def _without_credentials(value: object) -> object:
    """Every text in a page passes through here. Markup consists of texts that already did."""
    return redact(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gridfleet.web"),
        autoescape=True,
        finalize=_without_credentials,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "as_dict": asdict,
        "breakable": _breakable,
        "clock": timestamp,
        "colour": colours.of_state,
        "counted": counted,
        "duration": show_duration,
        "file_name": lambda path: Path(path).name,
        "number": number,
        "plain": plots.plain,
        "plural": plural,
        "percent": percent,
        "prose": _prose,
        "quote": shlex.quote,
        "seconds": seconds,
    }
    environment.globals |= {
        "address": address,
        "asset": asset,
        "fingerprint": fingerprint,
        "show_difference": show_difference,
        "show_value": show_value,
        "in_points": in_points,
        "expectation": Expectation.parse,
        "version": metadata.version("gridfleet"),
        "key_figures": verdict.key_figures,
        "run_headline": verdict.headline,
        "summary_text": summary_text,
        "why_wording": why_wording,
        "Column": Column,
        "COLUMN_COLOURS": colours.COLUMNS,
        "MACHINES": MACHINES,
        "NEVER": NEVER,
        "CONTENT_POLICY": CONTENT_POLICY,
        "SCRIPTS": SCRIPTS,
        "STATES": STATES,
    }
    return environment
