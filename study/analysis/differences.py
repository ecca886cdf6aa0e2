"""The settings in which some runs differ, without those that only follow from others."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from common.cli.overrides import as_overrides
from common.errors import InputError, listing
from study.analysis.run_frame import ABSENT, ATTACKERS, NOT_SETTINGS, PLACE

# What may change along with a key, without being a further difference.
_FOLLOWERS = {
    "attack": ("epsilon", "adversary.links"),
    "epsilon": ("adversary.links",),
    "aggregator": ("strategy",),
    "adversary.count": ("adversary.fraction", "adversary.nodes", "aggregator.f", "attack"),
    "adversary.fraction": ("adversary.count", "adversary.nodes", "aggregator.f", "attack"),
    "adversary.nodes": (*ATTACKERS, "adversary.seats", "aggregator.f"),
    "adversary.seats": ("adversary.nodes",),
    "nodes": ("adversary.fraction", "adversary.nodes"),
    "rounds": ("eval.every",),
    PLACE: ("setting", "topology", "mixing"),
    "topology": (PLACE, "setting", "mixing"),
    "setting": (PLACE, "mixing"),
}


def further_differences(runs: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    """Those beyond the keys, each with its values."""
    held = {key: [it for it in each if it != ABSENT] for key, each in _varying(runs).items()}
    further = {key: it for key, it in held.items() if len(it) > 1 and not _follows(key, keys)}
    return [f"{key} ({listing(values)})" for key, values in _causes(further).items()]


def keys_to_tell_apart(runs: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    """Those keys, and as many more as leave no group that differs in more than the seed."""
    groups = runs.drop_duplicates("condition").groupby(list(keys), sort=False)
    mixed = next((group for _, group in groups if len(group) > 1), None)
    if mixed is None:
        return list(keys)
    return keys_to_tell_apart(runs, [*keys, *_causes(_varying(mixed))])


def refusal_to_average(runs: pd.DataFrame, keys: Sequence[str]) -> InputError:
    causes = _causes(_varying(runs))
    where = ", ".join(f"{key}={runs[key].iloc[0]}" for key in keys if runs[key].iloc[0] != ABSENT)
    differences = "; ".join(
        f"{key} ({listing(it if it != ABSENT else 'not set' for it in values)})"
        for key, values in causes.items()
    )
    newest = max(runs.to_dict("records"), key=lambda run: run["result"].folder.stat().st_mtime)
    choice = as_overrides({key: newest[key] for key in causes if newest[key] != ABSENT})
    hint = f" The newest run has {choice}." if choice else ""
    if any(key.endswith("source") for key in causes):
        hint += " A source is a version of the code."
    return InputError(
        f"The runs with {where} differ in more than the seed, and so cannot be averaged: "
        f"{differences}. Filter on that, or put it on an axis.{hint}"
    )


def _varying(runs: pd.DataFrame) -> dict[str, list[Any]]:
    firsts = runs.drop_duplicates("condition").drop(columns=[*NOT_SETTINGS, "seed"])
    values = {key: list(firsts[key].unique()) for key in firsts}
    return {key: each for key, each in values.items() if len(each) > 1}


def _causes(varying: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Choices come before their options, as tau differs anyway where the rule does."""
    causes: dict[str, list[Any]] = {}
    for key in sorted(varying, key=lambda key: (key == PLACE, key != "attack", "." in key)):
        is_set_once = len([it for it in varying[key] if it != ABSENT]) < 2
        if not (_follows(key, list(causes)) or (causes and is_set_once)):
            causes[key] = varying[key]
    return causes


def _follows(key: str, others: Sequence[str]) -> bool:
    """Whether it is one of them, an option of one, or changes along with one."""
    owners = [*others, *(it for other in others for it in _FOLLOWERS.get(other, ()))]
    return f"{key}.".startswith(tuple(f"{it}." for it in owners))
