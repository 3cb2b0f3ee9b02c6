"""From a survey to groups: counts, what waits behind them, and a chain for an example."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from gridfleet.analysis import history
from gridfleet.analysis.why.classify import Survey, Times, gravity
from gridfleet.analysis.why.context import WhyContext
from gridfleet.analysis.why.results import Cause, Group, Step
from gridfleet.common.states import MACHINES
from gridfleet.common.units import NEVER, SECOND, next_multiple

Key = tuple[str, int]
"""An entity and a row id."""


def step(context: WhyContext, key: Key) -> Step:
    entity, id_ = key
    (row,) = context.rows(f"{history.named(MACHINES[entity])} WHERE x.id = :id", id=id_)
    return Step(*history.describe(row)[:5])


class Grouper:
    def __init__(self, context: WhyContext, survey: Survey) -> None:
        self._context = context
        self._survey = survey
        self._parents: dict[tuple[str, str], dict[int, int]] = {}
        self._resubmissions: defaultdict[int, set[int]] = defaultdict(set)
        """A request alone can be awaited by several rows."""
        for link, pairs in reversed(survey.links):
            if link.child == link.parent:
                for original, resubmission in pairs:
                    self._resubmissions[original].add(resubmission)
            else:
                self._parents[link.child, link.parent] = dict(pairs)

    def everything(self) -> tuple[Group, ...]:
        return self._ranked(self._group(cause, held) for cause, held in self._survey.held.items())

    def below(self, subject: Key) -> tuple[Group, ...]:
        """The groups of the rows that one row waits for, and of the row itself."""
        within = self._descendants(subject)
        found = []
        for cause, held in self._survey.held.items():
            own = {
                entity: {row: times[row] for row in rows}
                for entity, times in held.items()
                if (rows := within[entity].intersection(times))
            }
            if own:
                found.append(self._group(cause, own, subject, within))
        return self._ranked(found)

    def _ranked(self, groups: Iterable[Group]) -> tuple[Group, ...]:
        return tuple(
            sorted(
                groups, key=lambda g: (gravity(g.cause), -sum(g.counts.values()), g.cause.reason)
            )
        )

    def _group(
        self,
        cause: Cause,
        held: Mapping[str, Times],
        top: Key | None = None,
        within: Mapping[str, set[int]] | None = None,
    ) -> Group:
        soonest, entity = min((min(times.values()), entity) for entity, times in held.items())
        example = entity, min(row for row, time in held[entity].items() if time == soonest)
        behind = {
            entity: count
            for entity, rows in self._ancestors(held).items()
            if (
                count := len(
                    (rows & within[entity] if within else rows).difference(held.get(entity, ()))
                )
            )
        }
        chain = self._chain(example, top, within) if entity in MACHINES else []
        return Group(
            cause,
            {entity: len(times) for entity, times in held.items()},
            {entity: behind[entity] for entity in reversed(list(MACHINES)) if entity in behind},
            self._until(cause, soonest),
            tuple(step(self._context, key) for key in reversed(chain)),
        )

    def _until(self, cause: Cause, time: int) -> float | None:
        """A daemon acts at its first cycle from then on."""
        scenario = self._context.scenario
        if time >= NEVER:
            return None
        known = cause.daemon in scenario.daemon_names
        interval = scenario.settings_of(cause.daemon or "").interval if known else 0
        return next_multiple(max(time, self._context.now), interval) / SECOND

    def _ancestors(self, held: Mapping[str, Times]) -> dict[str, set[int]]:
        """The links are in order from the bottom up."""
        found = defaultdict(set, {entity: set(times) for entity, times in held.items()})
        for (child, parent), parent_of in self._parents.items():
            found[parent].update(map(parent_of.__getitem__, parent_of.keys() & found[child]))
        for original in sorted(self._resubmissions):  # a Resubmission is younger than its original
            if original in found["request"]:
                found["request"] |= self._resubmissions[original]
        return found

    def _descendants(self, subject: Key) -> defaultdict[str, set[int]]:
        found = defaultdict(set, {subject[0]: {subject[1]}})
        for original in sorted(self._resubmissions, reverse=True):
            if self._resubmissions[original] & found["request"]:
                found["request"].add(original)
        for (child, parent), parent_of in reversed(self._parents.items()):
            if parents := found[parent]:
                found[child].update(row for row, its in parent_of.items() if its in parents)
        return found

    def _chain(self, key: Key, top: Key | None, within: Mapping[str, set[int]] | None) -> list[Key]:
        """From a row up to `top`, or else as far as rows wait for it."""
        entity, id_ = key
        above = [
            (parent, parent_of[id_])
            for (child, parent), parent_of in self._parents.items()
            if child == entity and id_ in parent_of
        ]
        if entity == "request" and within:
            above = [(entity, row) for row in self._resubmissions.get(id_, set()) & within[entity]]
        if key == top or not above:
            return [key]
        between: Iterable[Key] = ()
        if entity == "transfer":
            between = self._context.tuples("SELECT 'job', job FROM transfer WHERE id = :id", id=id_)
        return [key, *between, *self._chain(above[0], top, within)]
