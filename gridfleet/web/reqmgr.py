"""ReqMgr2's request routes."""

from fastapi import APIRouter

router = APIRouter()
