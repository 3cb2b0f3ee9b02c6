"""How values are written on a page."""

from markupsafe import Markup

from gridfleet.common.units import SECOND, show_duration


def percent(share: float | None) -> str:
    """To three figures, or as many more as keep "nearly all" from reading as all."""
    if share is None:
        return "-"
    return f"{share * 100:.{6 if 0.999 < share < 1 else 3}g}%"


def seconds(value: float | None) -> str:
    return "-" if value is None else show_duration(value * SECOND)


def number(value: float) -> str:
    return f"{value:,.0f}"


def counted(count: int, thing: str) -> str:
    many = "copies" if thing == "copy" else f"{thing}s"
    return f"{count:,} {thing if count == 1 else many}".replace("_", " ")


def breakable(key: str) -> Markup:
    """A dotted key that may wrap after each dot."""
    return Markup(".<wbr>").join(key.split("."))
