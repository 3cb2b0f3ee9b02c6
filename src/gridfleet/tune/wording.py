"""A tuning's answer in sentences, the same in the terminal, in JSON and in the HTML report."""

from collections import Counter
from collections.abc import Iterator

from gridfleet.common.formatting import counted, listed
from gridfleet.sweep.aggregate import Change, Engine, show_estimate, show_value
from gridfleet.sweep.plan import spell
from gridfleet.tune import outages
from gridfleet.tune.answer import Answer, Confirmation, RequirementOutcome, at_edge
from gridfleet.tune.plan import TunePlan


def question(plan: TunePlan) -> str:
    aims = [f"{'maximize' if o.maximize else 'minimize'} {o.metric}" for o in plan.objectives]
    required = f", with {listed(plan.requirements)}" if plan.requirements else ""
    return f"{listed(aims)}{required}"


def engine(answer: Answer) -> str:
    if answer.engine == Engine.FAST:
        return "on the fast engine, which checks no invariants"
    return "on the daemons"


def headline(answer: Answer) -> str:
    if not answer.finished:
        return f"Not finished: {len(answer.trials):,} of {counted(answer.plan.budget, 'policy')}"
    if not (last := answer.confirmation):
        return "No policy gave a result"
    if last.best.outcome is RequirementOutcome.MISSES:
        return "No policy meets the requirements"
    if last.too_few_outages:
        return "Too few outages to decide"
    if last.best.outcome is RequirementOutcome.UNDECIDED:
        return "No policy is shown to meet the requirements"
    if answer.plan.requirements:
        return "The best policy meets the requirements on unseen seeds"
    return "The best policy, measured again on unseen seeds"


def is_recommended(answer: Answer) -> bool:
    last = answer.confirmation
    return bool(last and last.best.outcome is RequirementOutcome.MEETS and not last.too_few_outages)


def confirmed_on(last: Confirmation) -> str:
    seen = f", with {counted(sum(last.outages.values()), 'outage')}" if last.outages else ""
    return f"{counted(last.seeds, 'seed')} that the search never saw{seen}"


def remarks(answer: Answer) -> list[str]:
    """What a reader must know before acting on the figures."""
    last = answer.confirmation
    found = [*_limits(answer, last), *_cautions(answer, last)] if last else []
    return [*found, *_left_out(answer), *answer.notices]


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
        more = f"--confirm to {last.seeds_to_decide}" if last.seeds_to_decide else "--seeds"
        yield (
            f"Too few outages to decide: the unseen seeds held {lack}. "
            f"Raise {more}, or make the work last longer (`for`, `count` or `until`)."
        )
    for text, wanted in plan.requirements.items():
        found = best.score(wanted.name)
        within = wanted.met_by(found.low) and wanted.met_by(found.high)
        if within:
            continue
        shown = show_estimate(wanted.name, found)
        yield f"The nearest policy is limited by {text}: it has {shown}."
        means = (each.score(wanted.name).mean for each in answer.trials)
        if not (able := sum(map(wanted.met_by, means))):
            yield f"No policy met {text} in the search. Widen the ranges, or vary another key."
        elif len(plan.requirements) > 1:
            yield f"{counted(able, 'policy')} met {text} by itself in the search, on the mean."
    if best.outcome is RequirementOutcome.UNDECIDED and not last.too_few_outages:
        if last.seeds_to_decide:
            yield f"These seeds are too few to decide. Raise --confirm to {last.seeds_to_decide}."
        else:
            yield "It is too near the bound for more seeds to confirm it. Loosen the bound."


def _cautions(answer: Answer, last: Confirmation) -> Iterator[str]:
    plan, best, present = answer.plan, last.best, last.present
    for key in at_edge(plan, best):
        yield (
            f"{key} = {best.setting[key]} is at the edge of its range, "
            "so a better value may lie beyond it."
        )
    searched = next((each for each in answer.closest if each.setting == best.setting), None)
    alike = [t for t in answer.closest if searched and t.metrics == searched.metrics]
    for key, value in best.setting.items():
        if others := {each.setting[key]: None for each in alike if each.setting[key] != value}:
            yield f"{key} = {listed(others, conjunction='or')} did exactly as well in the search."
    aim = plan.objectives[0]
    gain = Change.HIGHER if aim.maximize else Change.LOWER
    if (
        present.outcome is RequirementOutcome.MEETS
        and best.differences[aim.metric].change is not gain
    ):
        meets = "meets the requirements, and " if plan.requirements else ""
        yield f"The present policy {meets}is not measurably worse in {aim.metric}."
    lost = best.differences.get("file.lost.share")
    if lost and lost.change is Change.HIGHER:
        yield "This policy loses more files than the present one."
    for name, late in answer.late.items():
        if any(each.score(name) != each.metrics[name] for each in (*answer.trials, present, best)):
            yield (
                f"{name} leaves out what never arrived. So policies are judged by it with losses: "
                "each counts as late as the slowest arrival on its seed, "
                f"and at least {show_value(name, late)}."
            )
    for text, seeds in best.seeds_beyond.items():
        if seeds and text not in plan.requirements:
            yield f"It misses the scenario's expectation {text} on {seeds:,} of the seeds."
        elif seeds and best.outcome is RequirementOutcome.MEETS:
            yield f"{text} holds for the mean over seeds, but not on {counted(seeds, 'seed')}."
    if best.unfinished:
        yield f"It left work unfinished on {best.unfinished:,} of the seeds."
    if not last.outages:
        yield "No fault is drawn by chance, so this holds only for the scenario's own outages."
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
