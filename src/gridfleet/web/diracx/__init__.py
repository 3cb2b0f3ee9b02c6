"""DiracX's job routes."""

from gridfleet.web.diracx.routes import router

__all__ = ["router"]
