"""How far a piece of work has come within a simulated service."""

from enum import IntEnum


class Phase(IntEnum):
    """The `phase` of a Rucio copy, a tape recall, a job run in Condor or a file in FTS."""

    QUEUED = 0
    ACTIVE = 1
    """It holds a slot."""
    ENDED = 2
    ACKNOWLEDGED = 3
    """It has ended, and the client has taken its result. Only FTS uses this."""
