"""A tuning's answer in sentences, the same in the terminal, in JSON and in the HTML report."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gridfleet.analysis.verdict import Tone
from gridfleet.common.formatting import MISSING, counted, listed
from gridfleet.scenario.expectations import Expectation, judges_losses
from gridfleet.scenario.tables import CURVE
from gridfleet.scenario.unused import is_about_idle_fault
from gridfleet.sweep.aggregate import Change, Engine, show_difference, show_estimate, show_value
from gridfleet.sweep.intervals import Estimate
from gridfleet.sweep.plan import spell
from gridfleet.tune import outages
from gridfleet.tune.answer import Answer, Confirmation, RequirementOutcome, at_edge, equal_values
from gridfleet.tune.plan import TunePlan, is_required

_LOST = "file.lost.share"


class ComparedRow(NamedTuple):
    """Of the table that sets the best policy beside the present one."""

    label: str
    present: str
    best: str
    difference: str = ""


def question(plan: TunePlan) -> str:
    aims = [f"{'maximize' if o.maximize else 'minimize'} {o.metric}" for o in plan.objectives]
    required = f", with {listed(plan.requirements)}" if plan.requirements else ""
    return f"{listed(aims)}{required}"


def effort(answer: Answer) -> str:
    tried = f"{counted(len(answer.trials), 'policy')} on {counted(answer.seeds, 'seed')}"
    closest = f", and the closest on {answer.closest[0].seeds:,}" if answer.closest else ""
    fast = answer.engine == Engine.FAST
    engine = "the fast engine, which checks no invariants" if fast else "the daemons"
    return f"Tried {tried}{closest}: {counted(answer.runs, 'run')} on {engine}."


def headline(answer: Answer) -> str:
    tried = len(answer.trials)
    if not answer.finished and tried >= answer.plan.budget:
        return "Not finished: no policy is confirmed yet"
    if not answer.finished:
        return f"Not finished: {tried:,} of {counted(answer.plan.budget, 'policy')} tried"
    if not (last := answer.confirmation):
        return "No policy gave a result"
    if any(not each.setting for each in answer.left_out):
        return "The present policy crashed or broke an invariant, so no comparison with it holds"
    if answer.recommended is last.present:
        if not answer.is_confirmed:
            return "Keep the present policy: no other is shown to meet the requirements"
        if last.best.setting == answer.plan.present:
            return f"Keep the present policy: it is the best of {tried:,} tried"
        aim = answer.plan.objectives[0].metric
        return f"Keep the present policy: the best found is not measurably better in {aim}"
    if last.best.outcome is RequirementOutcome.MISSES:
        return f"No policy meets the requirements, of {tried:,} tried"
    if last.too_few_outages:
        return "Too few outages to decide"
    if last.best.outcome is RequirementOutcome.UNDECIDED:
        return "No policy is shown to meet the requirements"
    does = "meets the requirements" if answer.plan.requirements else "beats the present one"
    limit = "" if last.outages else ", with the scenario's own outages"
    return f"The best policy {does} on unseen seeds{limit}"


def tone(answer: Answer) -> Tone:
    """Good only for a confirmed policy with no warning."""
    last = answer.confirmation
    if any(each.exit_status for each in answer.left_out) or (answer.finished and not last):
        return Tone.BAD
    if last and not answer.recommended and last.best.outcome is RequirementOutcome.MISSES:
        return Tone.BAD
    return Tone.GOOD if answer.is_confirmed and not warnings(answer) else Tone.WARN


def best_or_nearest(answer: Answer) -> str:
    last = answer.confirmation
    return "best" if last and last.best.outcome is RequirementOutcome.MEETS else "nearest"


def findings(answer: Answer) -> list[str]:
    """Which policy is best, by how much, and how sure that is."""
    if not (last := answer.confirmation):
        return []
    plan, best, present = answer.plan, last.best, last.present
    found = [f"The {best_or_nearest(answer)} is {spell(best.setting)}."]
    for name in (each.metric for each in plan.objectives):
        before, after = (show_value(name, each.score(name).mean) for each in (present, best))
        change = f"from {before} to {after} ({show_difference(name, best.differences[name])})"
        if _counts_losses(last, name):
            before, after = (show_value(name, each.metrics[name].mean) for each in (present, best))
            change += f" with losses, and from {before} to {after} for what arrives"
        found.append(f"It takes {name} {change}.")
    for text, wanted in plan.requirements.items():
        before, after = (shown(plan, wanted.name, e.score(wanted.name)) for e in (present, best))
        found.append(f"For {text} it has {after}, and the present policy {before}.")
    return found


def shown(plan: TunePlan, name: str, found: Estimate) -> str:
    """A mean and its interval, never rounded across a requirement's bound."""
    return show_estimate(name, found, list(plan.requirements))


def comparison(plan: TunePlan, last: Confirmation) -> tuple[list[ComparedRow], list[ComparedRow]]:
    """The rows of the varied keys, and those of the metrics."""
    present, best, metrics = last.present, last.best, []
    keys = [
        ComparedRow(key, plan.present[key] or MISSING, value) for key, value in best.setting.items()
    ]
    for name in plan.metrics:
        before, after = (shown(plan, name, each.metrics[name]) for each in (present, best))
        difference = show_difference(name, best.differences[name])
        if _counts_losses(last, name):
            metrics.append(ComparedRow(name, before, after))
            before, after = (shown(plan, name, each.score(name)) for each in (present, best))
            metrics.append(ComparedRow("  with losses", before, after, difference))
        else:
            metrics.append(ComparedRow(name, before, after, difference))
    return keys, metrics


def _counts_losses(last: Confirmation, name: str) -> bool:
    return any(each.score(name) != each.metrics[name] for each in (last.present, last.best))


def how_to_apply(answer: Answer) -> str:
    plan, last = answer.plan, answer.confirmation
    is_present = last and last.best.setting == plan.present
    if is_present and not plan.changes:
        return "The scenario already has this:"
    if is_present or (answer.recommended and answer.recommended.setting):
        return "Merge this into the scenario:"
    return "To try the best found all the same, merge this into the scenario:"


def replay_gives(plan: TunePlan, last: Confirmation) -> str:
    """The figures of the one run that the replay command makes."""
    metrics = last.best.first_run.metrics if last.best.first_run else {}
    figures = [f"{name} {show_value(name, metrics.get(name))}" for name in plan.metrics]
    return f"That seed gives {listed(figures)}."


def confirmed_on(last: Confirmation) -> str:
    seen = f", with {counted(sum(last.outages.values()), 'outage')}" if last.outages else ""
    return f"{counted(last.seeds, 'seed')} that the search never saw{seen}"


def remarks(answer: Answer) -> list[str]:
    """All that a reader must know before acting on the figures."""
    return [*warnings(answer), *notes(answer)]


def warnings(answer: Answer) -> list[str]:
    """Why no policy is recommended, and the harm that the requirements did not rule out."""
    last = answer.confirmation
    idle = filter(is_about_idle_fault, answer.notices)
    return [*_limits(answer, last), *_harm(answer, last), *idle] if last else []


def notes(answer: Answer) -> list[str]:
    last = answer.confirmation
    found = [*_cautions(answer, last), *last.best.notices] if last else []
    found += [*_left_out(answer), *answer.notices]
    return [each for each in dict.fromkeys(found) if each not in warnings(answer)]


def _limits(answer: Answer, last: Confirmation) -> Iterator[str]:
    """Why no policy is recommended, and what to change."""
    plan, best = answer.plan, last.best
    if last.too_few_outages:
        rarest = min(last.outages, key=last.outages.__getitem__)
        seen = counted(sum(last.outages.values()), "outage")
        if sum(last.outages.values()) < outages.ENOUGH:
            lack = f"{seen} while there was work, and it takes {outages.ENOUGH}"
        else:
            lack = (
                f"{counted(last.outages[rarest], 'outage')} of the fault {rarest}, "
                f"and it takes {outages.ENOUGH_OF_EACH} of each"
            )
        more = f"Raise --confirm to {last.seeds_to_decide}, or make" if last.seeds_to_decide else ""
        yield (
            f"The unseen seeds held {lack} to decide. "
            f"{more or 'Make'} the work last longer (`for`, `count` or `until`)."
        )
    for text, wanted in plan.requirements.items():
        found = best.score(wanted.name)
        within = wanted.met_by(found.low) and wanted.met_by(found.high)
        if within:
            continue
        yield f"The nearest policy is limited by {text}: it has {shown(plan, wanted.name, found)}."
        means = (each.score(wanted.name).mean for each in answer.trials)
        if not (able := sum(map(wanted.met_by, means))):
            remedy = _remedy(plan, "widen the ranges, or vary another key")
            yield f"No policy met {text} in the search. {remedy}"
        elif len(plan.requirements) > 1:
            yield f"{counted(able, 'policy')} met {text} by itself in the search, on the mean."
    if best.outcome is RequirementOutcome.UNDECIDED and not last.too_few_outages:
        if last.seeds_to_decide:
            yield f"These seeds are too few to decide. Raise --confirm to {last.seeds_to_decide}."
        else:
            remedy = _remedy(plan, "loosen the bound")
            yield f"It is too near the bound for more seeds to confirm it. {remedy}"


def _remedy(plan: TunePlan, otherwise: str) -> str:
    if plan.budget == plan.combinations:
        return f"{otherwise.capitalize()}."
    return (
        f"Only {plan.budget:,} of the {plan.combinations:,} policies in the ranges were tried, "
        f"so raise --budget first. Then {otherwise}."
    )


def _harm(answer: Answer, last: Confirmation) -> Iterator[str]:
    """Of the policy that the operator would then run."""
    plan, policy = answer.plan, answer.recommended or last.best
    which = f"The {best_or_nearest(answer) if policy.setting else 'present'} policy"
    bounds = {text: Expectation.parse(text).metric for text in policy.seeds_beyond}
    lost = policy.metrics.get(_LOST)
    if lost and lost.mean and not judges_losses(bounds, "file"):
        yield (
            f"{which} loses {show_value(_LOST, lost.mean)} of the files, and no requirement "
            f'limits that. Add one, such as --require "{_LOST} < 1%".'
        )
    if (more := policy.differences.get(_LOST)) and more.change is Change.HIGHER:
        yield f"{which} loses more files than the present one.{_price_of_losses(answer, last)}"
    for text, seeds in policy.seeds_beyond.items():
        if seeds and not is_required(Expectation.parse(text), plan.requirements.values()):
            yield f"{which} misses the scenario's expectation {text} on {_of(seeds, last)}."
    if policy.unfinished:
        yield f"{which} left work unfinished on {_of(policy.unfinished, last)}."


def _price_of_losses(answer: Answer, last: Confirmation) -> str:
    name = answer.plan.objectives[0].metric
    if name not in answer.late or not _counts_losses(last, name):
        return ""
    return (
        f" It is ranked as if a lost file were only {show_value(name, answer.late[name])} or so "
        f"late. If a loss costs you more, tighten the requirement on {_LOST}."
    )


def _of(seeds: int, last: Confirmation) -> str:
    return f"{seeds:,} of {last.seeds:,} seeds"


def _cautions(answer: Answer, last: Confirmation) -> Iterator[str]:
    plan, best, present = answer.plan, last.best, last.present
    if changes := [f"--set {change}" for change in plan.arguments.changes]:
        yield f"All figures, the present policy's too, are with {listed(changes)}."
    for key, own in plan.present.items():
        if own is None and key.rpartition(".")[2] in CURVE:
            yield f"{key} replaces the present policy's `waits`, so take those out of the scenario."
    for key in at_edge(answer, best):
        yield (
            f"{key} = {best.setting[key]} is at the edge of its range, "
            "so a better value may lie beyond it."
        )
    for key in best.setting:
        if others := equal_values(answer, best, key):
            yield f"{key} = {listed(others, conjunction='or')} did exactly as well in the search."
    for name, late in answer.late.items():
        if any(each.score(name) != each.metrics[name] for each in (*answer.trials, present, best)):
            yield (
                f"{name} leaves out what never arrived. So policies are judged by it with losses: "
                "each counts as late as the slowest arrival on its seed under any policy tried, "
                f"and at least {show_value(name, late)}."
            )
    for text, seeds in best.seeds_beyond.items():
        if seeds and best.requirements.get(text) is RequirementOutcome.MEETS:
            yield f"{text} holds for the mean over seeds, but not on {_of(seeds, last)}."
    if not last.outages:
        yield (
            "No outage is drawn by chance, so the unseen seeds have only those that the search "
            "saw. The answer is fitted to them, and says nothing of a longer one."
        )
    for failed in answer.confirmations[:-1]:
        yield (
            f"The search's first choice, {spell(failed.best.setting)}, was not confirmed on other "
            f"unseen seeds. These figures are from a second confirmation."
        )


def _left_out(answer: Answer) -> Iterator[str]:
    counts = Counter(each.why for each in answer.left_out)
    for each in answer.left_out:
        if count := counts.pop(each.why, 0):
            example = spell(each.setting) or "the present one"
            if each.seed is not None:
                example = answer.plan.command(each.setting, each.seed)
            yield f"Left out {counted(count, 'policy')}: {each.why} (such as {example})."
