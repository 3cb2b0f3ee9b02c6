"""One call, as it travels to a worker and back.

It travels as bytes, so that a scheduler on the way never loads a scenario or its plugins.
"""

import pickle
import threading
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from gridfleet.common.errors import BadInput
from gridfleet.common.logs import Logging

_turn = threading.Lock()
"""A Dask worker may have threads. Soaks gain nothing from them, and plugins do not expect them."""


def pack(function: Callable[[Any], object], item: object) -> bytes:
    return pickle.dumps((_version(), pickle.dumps((function, item))))


def do(packed: bytes) -> bytes:
    """On the worker."""
    wanted, call = pickle.loads(packed)
    try:
        if wanted != _version():
            raise BadInput(
                f"a worker has gridfleet {_version()}, and this is {wanted}; "
                "their results could differ, so install the same on both"
            )
        with _turn:
            Logging("critical").install()
            function, item = pickle.loads(call)
            return pickle.dumps(function(item))
    except BadInput as error:
        return pickle.dumps(BadInput(str(error)))


def unpack(reply: bytes) -> Any:
    if isinstance(result := pickle.loads(reply), BadInput):
        raise result
    return result


@cache
def _version() -> str:
    return version("gridfleet")
