"""When faults hold, and the arithmetic of work that meets an outage.

All of it follows from the scenario in force and its seed, so nothing here is stored or scheduled.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from threading import Lock
from typing import NamedTuple

from gridfleet.common.distributions import Distribution
from gridfleet.common.rng import KeyedRng, key_of
from gridfleet.common.units import LONGEST_DURATION, NEVER, next_multiple
from gridfleet.settings.faults import Effect, Fault, SiteResource, WorkOutcome, matching

MAX_UNBROKEN = 100_000
"""After this many windows with no break between them, a fault is taken never to end."""

_LAST_START = 2 * LONGEST_DURATION
"""Later than the end of any run."""


class Window(NamedTuple):
    """A fault holds from `start`, and no longer at `end`."""

    start: int
    end: int


class Windows:
    """Windows in order of time. Those that overlap or touch are merged."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(windows):
            self._add(start, end)

    def next(self, time: int) -> Window | None:
        """The window that holds at this time, or else the first to begin after it."""
        place = bisect_right(self._ends, time)
        return Window(self._starts[place], self._ends[place]) if place < len(self._ends) else None

    def at(self, time: int) -> Window | None:
        window = self.next(time)
        return window if window and window.start <= time else None

    def between(self, start: int, end: int) -> Iterator[Window]:
        """Those that hold at some time from `start` to `end`, both included."""
        while (window := self.next(start)) and window.start <= end:
            yield window
            start = window.end

    def _add(self, start: int, end: int) -> None:
        end = min(end, NEVER)
        if self._ends and start <= self._ends[-1]:
            self._ends[-1] = max(self._ends[-1], end)
        elif start < end:
            self._starts.append(start)
            self._ends.append(end)


class Recurring(Windows):
    """Windows that are drawn when they are first asked for. Each draw is keyed by its number."""

    def __init__(
        self, seed: int, key: int, at: int | None, every: Distribution, duration: Distribution
    ) -> None:
        super().__init__()
        self._rng = KeyedRng(seed, key, 0)
        self._every = every
        self._duration = duration
        self._upcoming = every.draw(self._rng, "fault every") if at is None else at
        self._drawing = Lock()  # the server's threads share it

    def next(self, time: int) -> Window | None:
        if time >= _LAST_START:
            return None
        with self._drawing:
            while self._upcoming < _LAST_START and not (self._ends and time < self._ends[-1]):
                self._draw_window()
        return super().next(time)

    def _draw_window(self) -> None:
        """Draw the upcoming window, and all that merge with it."""
        start = end = self._upcoming
        for _ in range(MAX_UNBROKEN):
            end = max(end, self._upcoming + self._duration.draw(self._rng, "fault duration"))
            self._rng.attempt += 1
            self._upcoming += self._every.draw(self._rng, "fault every")
            if self._upcoming > end:
                break
        else:
            end = self._upcoming = NEVER
        self._add(start, end)


_recurring = lru_cache(maxsize=4096)(Recurring)
"""Runs with one seed and different policies draw each window once between them."""


class _CutShort(Windows):
    """Other windows, of which the one that holds at `end` ends there."""

    def __init__(self, whole: "Calendar", end: int) -> None:
        self._whole = whole
        self._cut = whole.at(end)
        self._end = end

    def next(self, time: int) -> Window | None:
        window = self._whole.next(time)
        if window is None or window != self._cut:
            return window
        if max(time, window.start) < self._end:
            return Window(window.start, self._end)
        return self._whole.next(window.end)


class Calendar:
    """One fault at one target, and when it holds there."""

    def __init__(self, fault: Fault, windows: Windows) -> None:
        self.fault = fault
        """Its target is no pattern."""
        self.next = windows.next
        self.at = windows.at
        self.between = windows.between

    def ended_at(self, time: int) -> "Calendar":
        """With the window that holds at this time ended there. Later windows stay."""
        return Calendar(self.fault, _CutShort(self, time))

    def strikes(self, time: int, rng: KeyedRng) -> bool:
        return bool(self.at(time)) and self.picks(rng)

    def picks(self, rng: KeyedRng) -> bool:
        rate = 1 if self.fault.rate is None else self.fault.rate
        return rng.happens(f"fault {self.fault.name}", rate)


def calendars(fault: Fault, sites: Sequence[str], seed: int) -> Iterator[Calendar]:
    """A calendar for each of a fault's targets. A fault that happens once has one window."""
    if fault.windows:
        yield from _listed(fault, sites)
        return
    for target in fault.targets(sites):
        key = key_of(f"fault {fault.name} at {target}")
        if fault.every:
            windows: Windows = _recurring(seed, key, fault.at, fault.every, fault.duration)
        else:
            start = fault.at or 0
            length = fault.duration.draw(KeyedRng(seed, key, 0), "fault duration")
            windows = Windows([Window(start, start + length)])
        yield Calendar(fault.replace(target=target), windows)


def _listed(fault: Fault, sites: Sequence[str]) -> Iterator[Calendar]:
    places: defaultdict[tuple[str, SiteResource | None], list[Window]] = defaultdict(list)
    targets = matching(fault.target, sites)
    for each in fault.windows:
        resources = each.affects or fault.affects or (None,)
        for place in product(matching(each.site, targets), resources):
            places[place].append(Window(each.at, each.at + each.duration))
    for (site, resource), windows in places.items():
        there = fault.replace(target=site, affects=(resource,) if resource else None, windows=())
        yield Calendar(there, Windows(windows))


def striking(calendars: Iterable[Calendar], time: int, rng: KeyedRng) -> list[Fault]:
    """The faults that strike. One that holds at both ends of a link counts once."""
    struck = {each.fault.name: each.fault for each in calendars if each.strikes(time, rng)}
    return list(struck.values())


def next_window(calendars: Iterable[Calendar], time: int) -> Window | None:
    """Of the windows that are not over by this time, the one that begins first."""
    return min(filter(None, [each.next(time) for each in calendars]), default=None)


def first_cycle(calendars: Sequence[Calendar], time: int, interval: int, *, within: bool) -> int:
    """The first multiple of `interval` from `time` on that is within a window, or outside all."""
    for _ in range(MAX_UNBROKEN):
        time = next_multiple(time, interval)
        window = next_window(calendars, time)
        holds = window is not None and window.start <= time
        if time >= NEVER or holds == within:
            return min(time, NEVER)
        if window is None:
            break
        time = window.start if within else window.end
    return NEVER


class Outages:
    """The outages that affect one piece of work."""

    def __init__(self, calendars: Iterable[Calendar], *, all_hang: bool = False) -> None:
        self._hangs: list[Calendar] = []
        self._fails: list[Calendar] = []
        for each in calendars:
            hangs = all_hang or each.fault.effect is Effect.HANG
            (self._hangs if hangs else self._fails).append(each)

    @property
    def can_hang(self) -> bool:
        return bool(self._hangs)

    def next_hang(self, time: int) -> Window | None:
        """The hang that holds at this time, or else the first to begin after it."""
        return next_window(self._hangs, time)

    def clear_until(self, time: int) -> int:
        """The first moment, from this time on, at which any outage holds."""
        window = next_window([*self._hangs, *self._fails], time)
        return max(time, window.start) if window else NEVER

    def finish(self, start: int, work: int) -> int:
        """When `work` that begins at `start` is done, given that it stands still while hung."""
        unbroken = 0
        while self._hangs and start + work < NEVER:
            hang = self.next_hang(start)
            if hang is None or (start < hang.start and start + work <= hang.start):
                break
            unbroken = 1 if start < hang.start else unbroken + 1
            work -= max(0, hang.start - start)
            start = hang.end if unbroken < MAX_UNBROKEN else NEVER
        return min(start + work, NEVER)

    def hung(self, start: int, end: int) -> int:
        """For how much of the time from `start` to `end` work stands still."""
        windows = Windows(window for each in self._hangs for window in each.between(start, end))
        return sum(min(w.end, end) - max(w.start, start) for w in windows.between(start, end))

    def failure(self, start: int, end: int) -> WorkOutcome | None:
        """The first moment at which work that lasts from `start` to `end` is made to fail."""
        first, cause = max(end, start + 1), None
        for each in self._fails:
            if (window := each.next(start)) and window.start < first:
                first, cause = window.start, each.fault
        if cause is None:
            return None
        return WorkOutcome(max(start + (cause.delay or 0), first), cause.error_text)

    def outcome(self, start: int, work: int) -> WorkOutcome:
        """When `work` that begins at `start` ends, and its error if an outage fails it."""
        end = self.finish(start, work)
        return self.failure(start, end) or WorkOutcome(end, None)
