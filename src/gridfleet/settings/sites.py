"""Sites, their storage endpoints and the links between them."""

from gridfleet.common.settings import Count, Name, Settings, Share, setting

DISK = "_Disk"
DEFAULT_SLOTS = 100


def host_of(endpoint: str) -> str:
    """The site that an endpoint stores for: T1_US_FNAL_Disk is T1_US_FNAL's, and runs no job."""
    return endpoint.removesuffix(DISK)


def link_name(source: str, destination: str) -> str:
    return f"{host_of(source)}->{host_of(destination)}"


def on_link(pattern: tuple[str, str], source: str, destination: str) -> bool:
    ends = zip(pattern, (source, destination), strict=True)
    return all(wanted == "*" or host_of(wanted) == host_of(end) for wanted, end in ends)


class Site(Settings):
    name: Name = setting("T2_XX_Default", "A name that ends in `_Disk` is storage only.")
    slots: Count | None = setting(None, f"Jobs that can run at once; {DEFAULT_SLOTS} if left out.")
    failure_rate: Share | None = setting(None, "Overrides `grid.condor.failure_rate` here.")
