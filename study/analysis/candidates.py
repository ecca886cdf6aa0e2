"""The attacks that a search starts from, and the steps that it takes from one to the next."""

import math
from typing import Any

from common.attacks import ATTACKS, Adaptive, ScaledAttack
from study.analysis.runs import Changes

ONE_STEP = {"name": "adaptive", "horizon": 1}
PATIENT = ONE_STEP | {"memory": 200}
SHRINKING = ONE_STEP | {"aim": "immediate", "shrinking": 0.4}
_THOROUGH = {"effort": 4}  # too slow for every candidate, but it can decide on a collapse
# With hidden layers, each of these two leaves some rules far worse off than the other does.
FORGETFUL = ONE_STEP | {"memory": 3} | _THOROUGH
SHARP = ONE_STEP | {"memory": 6, "sharpness": 2.5}
_COLLAPSING = FORGETFUL | {"memory": 2, "sharpness": 0.71, "shrinking": 0.1}
_SHORT_MEMORY, _MOST_EFFORT = 3, 12
# A search within a round sees how far each sign moves the rule, but not which does more harm.
_MIRRORED_ALIE = {"name": "alie", "mirrored": True}
# Most promising first, as a small budget cuts the list short. A number multiplies the attack's
# default strength.
_CANDIDATES: list[tuple[str | dict[str, Any], float | str | None]] = [
    (PATIENT, None), (SHRINKING, None), ("ipm", "search"), (FORGETFUL, None), (SHARP, None),
    (_COLLAPSING, None),
    ("dissensus", "search"), ("state_override", None), (PATIENT | {"sharpness": 0.4}, None),
    ("noisy", 1), ("ipm", 1), (ONE_STEP | {"memory": 20}, None), ("alie", "search"),
    ("isolation", None), ("sign_flip", "search"), ("label_flip", None),
    ("fang", None), (_MIRRORED_ALIE, "search"), ("alie", 1), ("non_finite", None),
    ("min_max", None), ("mimic", None), ("sandtrap", None), ("sign_flip", 1), ("min_sum", None),
    ("gaussian", 1), ("spectral", "search"), ("alie", -1), ("poisonedfl", 1), ("rop", "search"),
    ("noisy", "search"), ("gaussian", "search"), ("backdoor", 1), ("spectral", 1), ("alie", 3),
    ("alie", -3), ("ipm", 5), ("noisy", 4), ("dissensus", 2), ("alie", 0.3), ("alie", -0.3),
    ("ipm", 0.25), ("noisy", 0), ("dissensus", 0.5), ("sign_flip", 5), ("gaussian", 0.01),
]  # fmt: skip
_LEAST_SHRINKING = 0.1
CLIMBED = ("epsilon", "sharpness", "memory", "shrinking")
"""The numbers that a search varies, those that matter most first."""


def starting_attacks(one_message: bool) -> list[Changes]:
    """With `one_message`, only those that need not tell receivers apart."""
    attacks = []
    for choice, strength in _CANDIDATES:
        kind: Any = ATTACKS.builtins[choice if isinstance(choice, str) else choice["name"]]
        if issubclass(kind, ScaledAttack) and not isinstance(strength, str):
            strength = round(kind.default_epsilon * strength, 6)
        if kind.has_fl_form or not one_message:
            attacks.append({"attack": choice, "epsilon": strength})
    return attacks


def backdoors(rounds: int, attackers: int) -> list[Changes]:
    return [
        *({"attack": "backdoor", "epsilon": strength} for strength in (1, 5, "search")),
        {
            "attack": {"name": "backdoor", "replacement": True, "rounds": rounds - 1},
            "epsilon": None,
        },
        {"attack": "neurotoxin", "epsilon": None},
        *([{"attack": "dba", "epsilon": None}] if attackers > 1 else []),
    ]


def neighbours_of(changes: Changes, option: str, factor: float, rounds: int) -> list[Changes]:
    """The same attack with that one of `CLIMBED` multiplied and divided, if it has the option."""
    attack, factors = _adaptive_in(changes), (factor, 1 / factor)
    if option == "epsilon":
        strength = changes.get("epsilon")
        if not isinstance(strength, int | float):
            return []
        return [changes | {"epsilon": _rounded(strength * it)} for it in factors]
    now = attack.get(option, ATTACKS.options_of(Adaptive)[option].default)
    if not attack or now is None:
        return []
    values: list[float] = [_rounded(now * it) for it in factors]
    if option == "shrinking" and not now:
        values = [_LEAST_SHRINKING]
    if option == "memory":  # which acts weakly, and not at all beyond the run's length
        lengths = (max(1, round(min(now, rounds) * it**2)) for it in factors)
        values = [length for length in lengths if length < rounds]
    return [changes | {"attack": attack | {option: value}} for value in values]


def sent_to_all_alike(changes: Changes) -> list[Changes]:
    """In DL, one message can drag all neighbours one way where their own would not."""
    attack = changes.get("attack")
    kind: Any = ATTACKS.builtins.get(attack["name"] if isinstance(attack, dict) else str(attack))
    return [] if kind and not kind.has_fl_form else [changes | {"adversary.consistent": True}]


def thorough(changes: Changes) -> Changes:
    attack = _adaptive_in(changes)
    return changes | {"attack": attack | _THOROUGH} if attack and "aim" not in attack else changes


def with_most_effort(changes: Changes) -> Changes:
    """A short memory averages few batches, and their noise can avert a collapse."""
    attack = _adaptive_in(changes)
    is_noisy = attack.get("memory", math.inf) <= _SHORT_MEMORY
    return changes | {"attack": attack | {"effort": _MOST_EFFORT}} if is_noisy else changes


def with_planning(changes: Changes) -> Changes:
    """The adaptive attack that plans, around this search if it is one."""
    attack = _adaptive_in(changes)
    options = {} if "aim" in attack else {k: v for k, v in attack.items() if k != "horizon"}
    return changes | {"attack": options | {"name": "adaptive"}, "epsilon": None}


def without_planning(changes: Changes) -> Changes:
    """A cheaper stand-in."""
    attack = _adaptive_in(changes)
    return changes | {"attack": attack | ONE_STEP} if attack else changes


def _adaptive_in(changes: Changes) -> dict[str, Any]:
    """Its name and options, or nothing if the attack is another."""
    attack = changes.get("attack")
    return attack if isinstance(attack, dict) and attack["name"] == "adaptive" else {}


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
