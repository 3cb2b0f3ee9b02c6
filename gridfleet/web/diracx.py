"""DiracX's job routes."""

from fastapi import APIRouter

router = APIRouter()
