"""The pages of a run."""

from fastapi import APIRouter

router = APIRouter()
