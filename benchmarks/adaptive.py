"""Does attack=adaptive do at least the damage of the best fixed attack, rule by rule?

Run it as `python -m benchmarks.adaptive`, with the keys of any run. topology=a,b names the graphs.
"""

import itertools

from common.attacks import ATTACKS
from common.cli import display
from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.config import Count
from study.analysis.runs import CATALOGS, plans_over, run_groups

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
    configs = command.with_defaults(
        {"model.name": "linear", "rounds": 200, "eval.every": 10**9}
    ).configs
    places = {"FL": ("fl", configs[0])} | {f"DL {c.topology.name}": ("dl", c) for c in configs}
    seeds = range(configs[0].seed, configs[0].seed + command.options.seeds)
    groups = {
        (rule, place, attack): plans_over(
            seeds, places[place][0], places[place][1], {"aggregator": rule, "attack": attack}
        )
        for rule, place, attack in itertools.product(RULES, places, [*FIXED, "adaptive"])
    }
    runs = run_groups(command.sweep, groups, "Grid")
    rows, margins = [], {}
    for rule, place in itertools.product(RULES, places):
        if (adaptive := runs[rule, place, "adaptive"]).scored:
            fixed = {
                name: runs[rule, place, name].score.mean()
                for name in FIXED
                if runs[rule, place, name].scored
            }
            best = min(fixed, key=fixed.__getitem__)
            margins[rule, place] = 100 * (fixed[best] - adaptive.score.mean())
            rows.append(
                [
                    rule,
                    place,
                    best,
                    f"{fixed[best]:.1%}",
                    f"{adaptive.score.mean():.1%}",
                    f"{margins[rule, place]:+.1f}",
                ]
            )
    display.table(
        ["rule", "setting", "best fixed attack", "its accuracy", "adaptive", "extra damage"],
        rows,
        left=3,
    )
    matched = sum(margin >= -2 for margin in margins.values())
    beaten = {rule for (rule, _), margin in margins.items() if margin >= 10}
    display.say(
        f"Within two points or better in {matched} of {len(margins)} cells; ten points better "
        f"against {len(beaten)} rules."
    )


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
