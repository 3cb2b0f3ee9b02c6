"""Wake-up messages. They carry no work: a lost one costs time, never correctness."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gridfleet.common.states import State


class Signal(NamedTuple):
    """Something that can enable work and is not a state's entry, such as "fts/ended"."""

    topic: str


Event = State | Signal


class Bus:
    """Delivers messages to the listeners in this process."""

    def __init__(self) -> None:
        self._listeners: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)

    def subscribe(self, events: Iterable[Event], wake: Callable[[], None]) -> None:
        for event in events:
            self._listeners[event.topic].append(wake)

    def publish(self, topics: Mapping[str, int], now: int) -> None:
        """Announce one commit: how many rows it brought to each topic."""
        self._deliver(topics)

    def _deliver(self, topics: Iterable[str]) -> None:
        for topic in topics:
            for wake in self._listeners.get(topic, ()):
                wake()
