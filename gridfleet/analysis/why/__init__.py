"""Why work has not finished: its root causes, and what would free it."""

from gridfleet.analysis.record import Record
from gridfleet.analysis.why.answers import Cause, Diagnosis, Explanation, Group, Step, Verdict

__all__ = ["Cause", "Diagnosis", "Explanation", "Group", "Step", "Verdict", "diagnose", "explain"]


def diagnose(record: Record) -> Diagnosis:
    """All unfinished work, grouped by root cause."""
    raise NotImplementedError


def explain(record: Record, entity: str, id: str) -> Explanation:
    """One entity, followed down its chain. Raises BadInput if there is none."""
    raise NotImplementedError
