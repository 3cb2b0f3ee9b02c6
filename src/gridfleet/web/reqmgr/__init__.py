"""Stands in for ReqMgr2's `request` entity."""

from gridfleet.web.reqmgr.routes import router

__all__ = ["router"]
