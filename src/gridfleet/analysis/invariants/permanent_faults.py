"""What the scenario takes away for good: daemons that never run, and faults that never end."""

from gridfleet.analysis.invariants.context import CheckContext, host
from gridfleet.common.units import NEVER


class PermanentFaults:
    def __init__(self, context: CheckContext) -> None:
        scenario = context.scenario
        self._endless = [fault for fault in scenario.faults if fault.end >= NEVER]
        # Every daemon signs in when it starts, so one that has not was left out of the run.
        started = {name for (name,) in context.tuples("SELECT name FROM actor")} - context.without
        down = self._targets("down")
        self._gone = self._targets("outage") | {
            name
            for name, settings in scenario.daemons
            if not settings.enabled or name not in started or down & {name, "*"}
        }

    def gone(self, *names: str) -> bool:
        """Whether one of these daemons or services is not coming back."""
        return not self._gone.isdisjoint(names)

    def closed(self, site: str) -> bool:
        """Whether a site will never start another job."""
        return self.gone("condor") or any(
            fault.kind == "outage"
            and host(fault.target) in (site, "*")
            and "compute" in (fault.affects or ())
            for fault in self._endless
        )

    def _targets(self, kind: str) -> set[str]:
        return {fault.target for fault in self._endless if fault.kind == kind}
