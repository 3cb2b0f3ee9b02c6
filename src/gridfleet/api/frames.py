"""Tables as pandas frames. pandas is optional, and is imported only when a frame is asked for."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gridfleet.common.errors import BadInput, suggest

if TYPE_CHECKING:
    from pandas import DataFrame


def require_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise BadInput(f"there is no frame {name!r}; {suggest(str(name), known)}")


def data_frame(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], types: Mapping[str, str]
) -> "DataFrame":
    """`types` keeps a column of numbers one, though some or all of its values are missing."""
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "frames need pandas: install it, or gridfleet with its `pandas` extra", name="pandas"
        ) from error
    frame = pandas.DataFrame(list(map(tuple, rows)), columns=list(columns))
    return frame.astype({name: types[name] for name in columns if name in types})
