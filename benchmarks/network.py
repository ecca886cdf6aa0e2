"""Does DL stay less robust than FL on real networks, and what does gradient tracking change?

Run it as `python -m benchmarks.network`, with the keys of any run.
"""

from collections.abc import Mapping

from common.cli import display
from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.config import Count
from common.intervals import Estimate
from study.analysis.runs import CATALOGS, Changes, Runs, plans_over, run_groups

RULES = ("mean", "scclip", "trimmed_mean")
# What changes in both settings, and what in DL alone.
CONDITIONS: dict[str, tuple[Changes, Changes]] = {
    "everyone, complete graph": ({}, {}),
    "sampling half": ({"network.participation": 0.5}, {}),
    "churn: half, for 20 rounds": ({"network.participation": 0.5, "network.spell": 20}, {}),
    "a fifth of the messages lost": ({"network.loss": 0.2}, {}),
    "up to 3 rounds late": ({"network.delay": 3}, {}),
    "4 random peers": ({}, {"topology": "random_peers"}),
    "2 random peers": ({}, {"topology": "random_peers", "topology.degree": 2}),
    "complete graph, 8 bits": ({}, {"channel": "quantize"}),
}
TRACKING_PLACES: dict[str, tuple[str, Changes]] = {
    f"{place}, {algorithm}": (setting, changes | {"algorithm": algorithm})
    for algorithm in ("plain", "gradient_tracking")
    for place, setting, changes in (
        ("FL", "fl", {}),
        ("torus", "dl", {"topology": "torus", "mixing": "metropolis"}),
    )
}
TRACKING_ATTACKS = ("none", "noisy", "alie", "ipm")


class Options(SweepOptions):
    seeds: Count = 5
    """Seeds for each run."""


def main(command: Command) -> None:
    config = command.with_defaults({"model.name": "mlp", "eval.every": 10**9}).config
    cells: dict[tuple, tuple[str, Changes]] = {}
    for rule in RULES:
        for name, (both, gossip) in CONDITIONS.items():
            for attack in ("none", "noisy"):
                shared = both | {"aggregator": rule, "attack": attack}
                cells[rule, name, "fl", attack] = "fl", shared
                cells[rule, name, "dl", attack] = "dl", shared | gossip
        for name, (setting, changes) in TRACKING_PLACES.items():
            for attack in TRACKING_ATTACKS:
                cells[rule, name, attack] = (
                    setting,
                    changes | {"aggregator": rule, "attack": attack},
                )

    seeds = range(config.seed, config.seed + command.options.seeds)
    groups = {
        key: plans_over(seeds, kind, config, changes) for key, (kind, changes) in cells.items()
    }
    runs = run_groups(command.sweep, groups, "Networks")
    for rule in RULES:
        own = {key[1:]: each for key, each in runs.items() if key[0] == rule}
        display.say(f"\naggregator={rule}")
        show_conditions(own)
        show_tracking(own)


def show_conditions(runs: Mapping[tuple, Runs]) -> None:
    rows = []
    for name in CONDITIONS:
        (fl_control, fl), (dl_control, dl) = (
            [runs[name, setting, attack] for attack in ("none", "noisy")]
            for setting in ("fl", "dl")
        )
        damages = fl_control.sample - fl.sample, dl_control.sample - dl.sample
        accuracies = [f"{100 * it.score.mean():.1f}" for it in (fl_control, fl, dl_control, dl)]
        traffic = dl["bytes_total"].mean() / fl["bytes_total"].mean()
        rows.append(
            [name, *accuracies, Estimate.of(damages[1] - damages[0]).points, f"{traffic:.1f}"]
        )
    header = ["", "FL", "attacked", "DL", "attacked", "DL's further damage", "traffic, DL / FL"]
    display.table(header, rows)


def show_tracking(runs: Mapping[tuple, Runs]) -> None:
    """The control's accuracy, how far it is behind plain FL's, and the damage of each attack."""
    rows = []
    for name in TRACKING_PLACES:
        control, *attacked = (runs[name, attack].sample for attack in TRACKING_ATTACKS)
        differences = [
            runs["FL, plain", "none"].sample - control,
            *(control - it for it in attacked),
        ]
        rows.append(
            [name, f"{100 * control.mean():.1f}", *(Estimate.of(it).points for it in differences)]
        )
    display.table(["", "no attack", "behind FL", *TRACKING_ATTACKS[1:]], rows)


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
