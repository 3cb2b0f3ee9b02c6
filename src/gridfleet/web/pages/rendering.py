"""Templates, and the files that pages load."""

import base64
import hashlib
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from gridfleet.analysis.progress import Column
from gridfleet.analysis.run_db import RunDatabase
from gridfleet.common.formatting import in_points, timestamp
from gridfleet.common.redaction import redact
from gridfleet.common.states import MACHINES, STATES
from gridfleet.common.units import NEVER, show_duration
from gridfleet.scenario.expectations import Expectation
from gridfleet.sweep.aggregate import Sweep
from gridfleet.sweep.measures import show_value
from gridfleet.web.pages import colours, settings, sweeps, words

ASSETS = {
    "plotly.js": ("plotly", "package_data/plotly.min.js"),
    "pages.js": ("gridfleet.web", "static/pages.js"),
    "pages.css": ("gridfleet.web", "static/pages.css"),
}
SCRIPTS = [name for name in ASSETS if name.endswith(".js")]

POLICY = "default-src 'none'; base-uri 'none'; img-src data: blob:; style-src 'unsafe-inline'"
"""A browser that is told this loads nothing from anywhere. Plotly styles its plots inline."""


@cache
def asset(name: str) -> str:
    package, path = ASSETS[name]
    return (files(package) / path).read_text(encoding="utf-8")


@cache
def fingerprint(name: str) -> str:
    return base64.b64encode(hashlib.sha256(asset(name).encode()).digest()).decode()


def address(page: str, **parameters: object) -> str:
    """Relative, so that pages work behind a proxy. A name goes in the query: it may hold `/..`."""
    query = urlencode({key: value for key, value in parameters.items() if value is not None})
    return f"{page}?{query}" if query else page


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def about_run(run_db: RunDatabase) -> dict[str, Any]:
    return {"name": run_db.meta("name"), "scenario": run_db.scenario, "database": run_db.path}


def about_settings(run_db: RunDatabase) -> dict[str, Any]:
    return {
        "settings": settings.settings(run_db.scenario),
        "lists": list(settings.entries(run_db.scenario)),
        "changes": run_db.db.execute("SELECT at, key, value FROM setting_change").fetchall(),
        "plugins": run_db.db.execute("SELECT name, sha256 FROM plugin").fetchall(),
    }


def about_sweep(sweep: Sweep) -> dict[str, Any]:
    return {
        "name": sweep.plan.name,
        "sweep": sweep,
        "policies": sweep.robust_settings,
        "plots": list(sweeps.draw(sweep)),
    }


def _without_credentials(value: object) -> object:
    """Every text in a page passes through here. Markup is made of texts that already have."""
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
        "breakable": words.breakable,
        "clock": timestamp,
        "colour": colours.of_state,
        "counted": words.counted,
        "duration": show_duration,
        "number": words.number,
        "percent": words.percent,
        "seconds": words.seconds,
    }
    environment.globals |= {
        "address": address,
        "asset": asset,
        "fingerprint": fingerprint,
        "show_value": show_value,
        "in_points": in_points,
        "expectation": Expectation.parse,
        "version": version("gridfleet"),
        "Column": Column,
        "COLUMN_COLOURS": colours.COLUMNS,
        "MACHINES": MACHINES,
        "NEVER": NEVER,
        "POLICY": POLICY,
        "SCRIPTS": SCRIPTS,
        "STATES": STATES,
    }
    return environment
