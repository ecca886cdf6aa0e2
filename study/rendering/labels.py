"""Short names for a defence and an attack, and the commands that make runs again."""

from collections import defaultdict
from collections.abc import Sequence

from common.attacks import ATTACKS, Adaptive
from common.catalog import Chosen
from common.cli.display import described
from common.cli.overrides import as_overrides
from common.config import Config, fitting_choices, flatten
from common.run.plan import Plan
from common.store.results import Result


def rule_of(plan: Plan) -> str:
    """With only those options that are not their defaults."""

    def short(chosen: Chosen) -> str:
        changed = {k: v for k, v in chosen.options.items() if v != chosen.parameters[k].default}
        return described({"name": chosen.name} | changed)

    has_rule = "aggregator" in plan.settings
    stages = [*plan.pre, plan.aggregator] if has_rule else [getattr(plan, plan.catalog.key)]
    label = " > ".join(map(short, stages))
    if plan.uses_f and plan.f != len(plan.roster.byzantine):
        label += f" (f={plan.f})"
    return f"{label} (oracle)" if plan.oracle else label


def tuned_options(before: Plan, after: Plan) -> str:
    """Those that were open, and are now set."""
    words = []
    for old, new in zip(
        *((*it.config.pre, it.config.aggregator) for it in (before, after)), strict=True
    ):
        key = "aggregator" if new is after.config.aggregator else "pre"
        words += [f"{key}.{k}={v}" for k, v in new.options.items() if k not in old.options]
    return " ".join(words).replace("aggregator.", "")


def attack_of(results: Sequence[Result], with_seats: bool) -> str:
    settings = results[0].settings
    attack = settings["attack"]
    words = [attack["name"], str(settings.get("epsilon", "")).removesuffix(".0")]
    words += [flag for flag in ("mirrored", "replacement") if attack.get(flag)]
    if attack["name"] == "adaptive":
        usual = ATTACKS.options_of(Adaptive)
        words += [f"{k}={v}" for k, v in attack.items() if k in usual and v != usual[k].default]
    if with_seats:
        seats = {",".join(result.settings["adversary"]["nodes"]) for result in results}
        words.append(f"at {seats.pop()}" if len(seats) == 1 else "at each seed's worst seat")
    if settings["adversary"].get("consistent"):
        words.append("(consistent)")
    return " ".join(filter(None, words))


def replay_of(plans: Sequence[Plan]) -> list[str]:
    """One command for those that differ only in their seed."""
    seeds = defaultdict(list)
    for plan in plans:
        seeds[_overrides(plan.config)].append(str(plan.config.seed))
    command = f"python -m {plans[0].setting}.main -m"
    return [f"{command} seed={','.join(each)} {overrides}" for overrides, each in seeds.items()]


def _overrides(config: Config) -> str:
    values = config.model_dump(exclude_defaults=True, exclude={"seed"})
    values |= config.model_dump(include=set(fitting_choices(values)))  # which may be the usual ones
    return as_overrides(flatten(values))
