"""What the report makes of the runs themselves, whichever command made them."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from common.intervals import Estimate
from common.store.results import Result
from study.analysis.conditions import (
    PLACE_KEYS,
    Condition,
    label,
    split,
    swept_keys,
)
from study.rendering.findings import Finding, Table, percent


def runs_table(conditions: Sequence[Condition]) -> Table:
    keys = swept_keys(condition.settings for condition in conditions)
    rows = []
    for condition in conditions:
        runs, scores = condition.scored, ["-", "-", "-"]
        if runs.results:
            worst = f"{100 * runs['score_worst'].mean():.1f}"
            scores = [
                runs.estimate.percent,
                worst,
                percent(runs["score_baseline"]).rstrip("%"),
            ]
        values = [str(condition.settings.get(key, "")) for key in keys]
        rows.append([*values, ", ".join(condition.flags), str(len(condition.results)), *scores])
    caption = (
        f"Final {_metrics_of(conditions)} in percent, with 95% intervals over seeds and the test "
        "sample, and that of the best constant prediction. Diverged runs score chance."
    )
    return Table(
        caption, [*keys, "flags", "seeds", "mean", "worst node", "constant"], rows, len(keys) + 1
    )


def pairs(conditions: Sequence[Condition]) -> Finding | None:
    matches = list(_matches(conditions))
    if not matches:
        return None
    keys = swept_keys(gossip.settings for gossip, _, _ in matches) or ["topology", "attack"]
    rows, signs = [], []
    for gossip, server, (fl, dl) in matches:
        gap = Estimate.of_gap(fl - dl, gossip.results[0].metric)
        flags = ", ".join(dict.fromkeys(gossip.flags + server.flags))
        scores = [str(len(fl)), percent(fl), percent(dl), gap.points]
        rows.append([label(gossip.settings, keys), flags, *scores])
        signs.append(None if gap.is_zero else gap.sign)
    verdict = (
        f"Of {len(rows)} matched pairs, DL ends below FL in {signs.count(1)} and above it in "
        f"{signs.count(-1)}; {signs.count(None)} are identical, and {signs.count(0)} "
        "inconclusive."
    )
    metrics = _metrics_of([gossip for gossip, _, _ in matches])
    caption = f"Mean {metrics}, paired by seed. One seed gives no interval, and so no conclusion."
    table = Table(caption, ["DL run", "flags", "seeds", "FL", "DL", "FL - DL, points"], rows, 2)
    return Finding("FL against DL in all stored runs", verdict, [], [table])


def _matches(conditions: Sequence[Condition]) -> Iterator[tuple[Condition, Condition, np.ndarray]]:
    """Each DL condition, the FL one that is the same in all else, and both samples."""

    def shared(condition: Condition) -> str:
        by_size = condition.settings.get("mixing") == "size"
        return json.dumps([split(condition.settings, PLACE_KEYS)[1], by_size], sort_keys=True)

    def by_seed(condition: Condition) -> dict[int, np.ndarray]:
        runs = condition.scored
        return {it.settings["seed"]: it.sample for it in runs.results}

    servers = {shared(c): c for c in reversed(conditions) if c.settings["setting"] == "fl"}
    for gossip in conditions:
        server = servers.get(shared(gossip))
        if server and gossip.gossips:
            fl, dl = by_seed(server), by_seed(gossip)
            if seeds := sorted(fl.keys() & dl.keys()):
                yield (
                    gossip,
                    server,
                    np.array([[each[seed] for seed in seeds] for each in (fl, dl)]),
                )


def examples(conditions: Sequence[Condition]) -> list[tuple[str, Result]]:
    """The first seed of each gossip condition, those with the most unequal nodes first."""
    gossip = [c for c in conditions if c.gossips and c.scored.results]
    keys = swept_keys(condition.settings for condition in gossip) or ["topology", "attack"]
    firsts = [(label(c.settings, keys), c.scored.results[0]) for c in gossip]
    firsts.sort(key=lambda it: it[1].summary["score_worst"] - it[1].summary["score_mean"])
    return [(f"{name}, seed {result.settings['seed']}", result) for name, result in firsts]


def _metrics_of(conditions: Sequence[Condition]) -> str:
    return " or ".join(dict.fromkeys(condition.metric for condition in conditions))
