"""The pages of `serve`, and the HTML report that holds the same in one file."""

from gridfleet.web.pages.rendering import render_report
from gridfleet.web.pages.routes import router

__all__ = ["render_report", "router"]
