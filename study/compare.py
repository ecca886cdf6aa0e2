"""FL or DL? A ladder of runs that changes one thing at a time, each rung beside its control."""

from collections import defaultdict
from typing import Any

from common.catalog import label
from common.cli import display
from common.cli.command import Command, SweepOptions
from common.cli.entry import entry_point
from common.cli.progress import shown_sweep
from common.config import Config, Count
from common.files import plain
from common.inputs import pinned
from common.intervals import unrounded
from common.run.plan import Plan
from common.run.sweep import Sweep
from study.analysis.ladder import ALONE, COMPLETE, CONSISTENT, FL, SERVER, Rung, gaps_in
from study.analysis.runs import (
    CATALOGS,
    CONTROL,
    Changes,
    folders_of,
    make_plan,
    plans_over,
    run_groups,
    what_seeds_vary,
)
from study.analysis.seats import extreme_seats, on_complete_graph, sparse_topology
from study.store.studies import Study


class Options(SweepOptions):
    seeds: Count = 5
    """Seeds for each run, counting up from seed."""


@pinned()
def compare(config: Config, seeds: int = 5, sweep: Sweep | None = None) -> Study:
    """One finding for each seat of the adversary."""
    plans = plans_over(
        range(config.seed, config.seed + seeds), "dl", config, {"adversary.server": False}
    )
    sweep = sweep or shown_sweep()
    sweep.check(plans[0])  # what was asked for must be possible, even if some other rung is not
    display.notes(plans)
    top, seats = f"DL {label(config.topology.name)}", extreme_seats(plans)
    groups = defaultdict(list)
    for seat, nodes_by_seed in seats.items():
        for plan, nodes in zip(plans, nodes_by_seed, strict=True):
            for rung, (setting, changes) in _ladder(
                plan, top, nodes, config.adversary.server
            ).items():
                control = make_plan(setting, plan.config, changes | CONTROL)
                groups[seat, rung, "control"].append(control)
                if plan.attacked and rung != ALONE:
                    groups[seat, rung, "attacked"].append(make_plan(setting, plan.config, changes))
    runs = run_groups(sweep, groups, "Comparison")

    rungs: dict[str, dict[str, dict[str, Any]]] = {seat: defaultdict(dict) for seat in seats}
    for (seat, rung, side), each in runs.items():
        rungs[seat][rung][side] = each.stored("score")
    plan = plans[0]
    data = {
        "seats": {seat: _gaps(each, top) for seat, each in rungs.items()},
        "rungs": rungs,
        "top": top,
        "settings": plan.settings,
        "oracle": plan.oracle,
        "strategy": label(config.strategy.name),
        "seeds_vary": what_seeds_vary(plan),
        "runs": folders_of(runs.values()),
    }
    return Study("compare", plain(data))


def _gaps(stored: dict[str, dict[str, Any]], top: str) -> dict[str, Any]:
    gaps = gaps_in({name: Rung.recalled(rung) for name, rung in stored.items()}, top)
    return {name: unrounded(gap.sample, gap.estimate) for name, gap in gaps.items()}


def _ladder(plan: Plan, top: str, seat: list[str], server: bool) -> dict[str, tuple[str, Changes]]:
    # Without sites, data goes by rank and not by seat, so all seats share the lower rungs.
    byzantine = seat if plan.data.sites else plan.roster.byzantine_names
    complete = on_complete_graph(plan) | {"adversary.nodes": byzantine}
    alone = {"topology": "alone", "aggregator": "mean", "pre": [], "channel": []}
    ladder = {
        ALONE: ("dl", complete | alone | {"algorithm": "plain"}),
        FL: ("fl", complete),
        CONSISTENT: ("dl", complete | {"adversary.consistent": True}),
        COMPLETE: ("dl", complete | {"adversary.consistent": False}),
        top: ("dl", {"adversary.nodes": seat, "adversary.consistent": False}),
    }
    return ladder | ({SERVER: ("fl", complete | {"adversary.server": True})} if server else {})


def main(command: Command) -> None:
    sparse = sparse_topology(command.config)
    config = command.with_defaults({"topology.name": sparse, "attack.name": "noisy"}).config
    compare(config, command.options.seeds, command.sweep).present(config.out)


if __name__ == "__main__":
    entry_point(main, __doc__, Options, CATALOGS)
