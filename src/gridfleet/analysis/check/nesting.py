"""The rule that PostJob must be at least as patient as the monitor."""

from gridfleet.common.units import NEVER, show_duration
from gridfleet.scenario.schema import Scenario


def unnested(scenario: Scenario) -> str | None:
    """What to tell a user whose jobs make transfers, if the rule is broken."""
    outer, inner = (
        dict(scenario.settings_of(daemon))["timeout"] for daemon in ("post_job", "fts_monitor")
    )
    if outer >= inner:
        return None
    patience = "never" if inner >= NEVER else show_duration(inner)
    return (
        f"The timers do not nest: daemons.post_job.timeout ({show_duration(outer)}) is shorter "
        f"than daemons.fts_monitor.timeout ({patience}), so PostJob can give up on files that "
        "FTS still holds."
    )
