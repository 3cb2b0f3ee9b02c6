"""What is kept of one run."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Run:
    seed: int
    exit_status: int
    """The one that `gridfleet soak` gives it."""
    end: str | None = None
    digest: str | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    expectations: dict[str, bool] = field(default_factory=dict)
    """Whether each was met."""
    violations: list[str] = field(default_factory=list)
    """The invariants that it broke."""
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    """Why there is no result."""

    @property
    def trusted(self) -> bool:
        return not self.error and not self.violations

    @property
    def unfinished(self) -> bool:
        return self.end not in (None, "finished")

    def answers(self, metrics: Iterable[str]) -> bool:
        """It does not if one of them was first asked for after it ran."""
        return bool(self.error) or all(name in self.metrics for name in metrics)
