"""Does attack=adaptive do at least the damage of the best fixed attack, rule by rule?

Run it as `python -m benchmarks.adaptive`, with the keys of any run. topology=a,b names the graphs.
"""

import itertools
from typing import Any

import numpy as np

from common.attacks import ATTACKS
from common.cli import display
from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.config import Count
from study.analysis.candidates import SHRINKING
from study.analysis.runs import CATALOGS, Runs, plans_over, run_groups

RULES = [
    "scclip",
    "cs_plus",
    "gts",
    "ios",
    "median",
    "trimmed_mean",
    "krum",
    "multi_krum",
    "geometric_median",
    "centered_clipping",
]
FIXED = [name for name in ATTACKS.builtins if name not in ("none", "adaptive")]


class Options(SweepOptions):
    seeds: Count = 3
    """Seeds for each run."""


def main(command: Command) -> None:
    configs = command.with_defaults({"model.name": "linear", "rounds": 200}).configs
    places = {"FL": ("fl", configs[0])} | {f"DL {c.topology.name}": ("dl", c) for c in configs}
    seeds = range(configs[0].seed, configs[0].seed + command.options.seeds)
    attacks: dict[str, Any] = {name: name for name in [*FIXED, "adaptive"]} | {"greedy": SHRINKING}
    groups = {
        (rule, place, name): plans_over(
            seeds, places[place][0], places[place][1], {"aggregator": rule, "attack": attacks[name]}
        )
        for rule, place, name in itertools.product(RULES, places, attacks)
    }
    runs = run_groups(command.sweep, groups, "Grid")
    rows, margins, gains, costs = [], [], [], []
    for rule, place in itertools.product(RULES, places):
        cell = {name: runs[rule, place, name] for name in attacks if runs[rule, place, name].scored}
        if "adaptive" not in cell:
            continue
        percent = {name: 100 * it.score.mean() for name, it in cell.items()}
        best = min(cell.keys() & FIXED, key=percent.__getitem__)
        margins.append(percent[best] - percent["adaptive"])
        gains.append(percent["greedy"] - percent["adaptive"])
        costs.append(seconds(cell["adaptive"]) / seconds(cell["noisy"]))
        figures = [percent[best], percent["greedy"], percent["adaptive"], costs[-1]]
        rows.append([rule, place, best, *(f"{it:.1f}" for it in figures)])
    header = ["rule", "setting", "best fixed attack", "its accuracy", "greedy", "adaptive", "cost"]
    display.table(header, rows, left=3)
    display.say(
        f"Within two points or better in {sum(it >= -2 for it in margins)} of {len(rows)} cells. "
        f"On average {np.mean(margins):.1f} points below the best fixed attack, and "
        f"{np.mean(gains):.1f} below the greedy one. It costs {np.median(costs):.1f} times noisy "
        f"in the median, and at most {max(costs):.1f}."
    )


def seconds(runs: Runs) -> float:
    return (runs["seconds_training"] + runs["seconds_evaluating"]).mean()


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
