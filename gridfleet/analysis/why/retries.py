"""Work that has failed and will be tried again: after a cooloff, into an outage, or for ever."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

from gridfleet.analysis.why.answers import Cause, Verdict
from gridfleet.analysis.why.outages import Outage
from gridfleet.analysis.why.scene import Hold, Rule, Rules, Scene
from gridfleet.common.retry import RetryPolicy
from gridfleet.common.states import NODE, PUBLICATION, TRANSFER, Machine
from gridfleet.common.units import NEVER
from gridfleet.daemons.grid.fts import EXISTS

_LOOP = 3
"""Failures after which work that is retried without limit counts as looping."""

_MOST_ATTEMPTS = 100
"""That are worth suggesting."""


def cooloff(daemon: str, error: str | None) -> Hold:
    after = f" after {_plain(error)!r}" if error else ""
    return Hold(Cause(Verdict.WAITING, "cooloff", f"it is cooling off{after}", daemon))


def into_outage(
    scene: Scene, entity: str, outage: Outage, attempt: int, due: int, daemon: str
) -> Hold:
    """The attempt after `attempt` is `due` while an outage still fails all work."""
    policy = _policy(scene, entity, outage.faults[0].complaint)
    cause = outage.cause("each attempt fails", daemon, escapes=True)
    if outage.endless or not policy.computable or policy.max_attempts > _MOST_ATTEMPTS:
        return Hold(cause)
    # Each wait is stretched by its jitter, and by the cycles of the daemons that pass it on.
    polls = sum(scene.scenario.settings_of(name).interval for name in _PASSED_ON_BY[entity])
    waits = (policy.nominal_wait(k) for k in range(attempt + 1, policy.max_attempts))
    if due + polls + sum(wait * (1 + policy.jitter) + polls for wait in waits) >= outage.end:
        return Hold(cause)
    length = outage.end - min(f.at for f in scene.scenario.faults if f in outage.faults)
    spans = accumulate(map(policy.nominal_wait, range(1, _MOST_ATTEMPTS)))
    enough = next((k for k, span in enumerate(spans, start=2) if span >= length), 0)
    own = not getattr(scene.scenario.retry, entity).overrides
    return Hold(
        replace(
            cause,
            code="outage-outlasts-retries",
            reason=f"{cause.reason}, and its {policy.max_attempts} attempts will be spent first",
            remedy="allow more attempts or a longer cooloff; `gridfleet check` does the arithmetic",
            settings=(f"retry.{entity}.max_attempts={enough}",)
            if own and enough > policy.max_attempts
            else (),
        )
    )


_PASSED_ON_BY = {
    "transfer": ("retry_manager", "asynch_transfer", "fts_monitor", "reporter"),
    "publication": ("dbs_publisher",),
}


def rules(scene: Scene) -> Rules:
    """A row forgets its error when its next attempt begins, so that is read from history."""
    for machine in (NODE, TRANSFER, PUBLICATION):
        policy = getattr(scene.scenario.retry, machine.entity)
        if any(each.max_attempts == NEVER for each in (policy, *policy.overrides)):
            query = f"""
                SELECT subject AS id, {NEVER}, reason FROM (
                    SELECT subject, reason, max(id) FROM event
                    WHERE target = {machine.cooloff} AND attempt >= {_LOOP} AND +subject IN (
                        SELECT id FROM {machine.entity} WHERE due IS NOT NULL)
                    GROUP BY subject)"""
            yield Rule(machine.entity, query, partial(_looping, scene, machine))


def _looping(scene: Scene, machine: Machine, error: str | None) -> Hold | None:
    error = _plain(error or "")
    passing = any(f.complaint in error and f.end < NEVER for f in scene.scenario.faults)
    if passing or _policy(scene, machine.entity, error).max_attempts < NEVER:
        return None
    reason = (
        f"it has failed {_LOOP} times or more, last with {error!r}, and is retried without limit"
    )
    if error == EXISTS:
        remedy, setting = "let a transfer replace its earlier copy", "safeguards.overwrite=true"
    else:
        remedy = "remove the cause of the error, or limit the attempts so that it fails"
        setting = f"retry.{machine.entity}.max_attempts={_LOOP}"
    overridden = error != EXISTS and getattr(scene.scenario.retry, machine.entity).overrides
    settings = () if overridden else (setting,)
    return Hold(Cause(Verdict.LOOPING, "endless-retries", reason, None, remedy, settings))


def _policy(scene: Scene, entity: str, error: str) -> RetryPolicy:
    policy: RetryPolicy = getattr(scene.scenario.retry, entity)
    return policy.for_error(error)


def _plain(error: str) -> str:
    return error.removeprefix("exit 1: ")
