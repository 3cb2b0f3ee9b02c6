"""The one application that `serve` and `up` run."""

from pathlib import Path

from fastapi import FastAPI

from gridfleet.web import diracx, pages, prometheus, reqmgr


def create_app(database: Path) -> FastAPI:
    app = FastAPI(title="gridfleet", docs_url=None, redoc_url=None)  # those pages need a CDN
    app.state.database = database
    for module in (pages, diracx, reqmgr, prometheus):
        app.include_router(module.router)
    return app
