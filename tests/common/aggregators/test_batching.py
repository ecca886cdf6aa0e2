"""Serving many receivers at once, and the kernels that it rests on."""

import dataclasses
import functools
import types

import networkx as nx
import numpy as np
import pytest
import torch

from common.aggregators import AGGREGATORS, NNM
from common.aggregators.defence import Defence
from common.aggregators.geometry import Pool
from common.compute import kernels
from common.network.exchange import Exchange
from common.network.messages import Forged, Messages
from common.network.roster import Roster
from common.network.wiring import Links, Wiring
from tests.common.aggregators import definitions
from tests.common.aggregators.test_aggregators import RULES, tensor


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("nodes", [10, 90])
@pytest.mark.parametrize("pre", [(), (NNM(),)], ids=["", "nnm"])
def test_all_receivers_at_once_equals_one_at_a_time(name, nodes, pre):
    """Ten nodes share one table of distances. Ninety are too sparse for that."""
    graph = nx.circulant_graph(nodes, [1, 2, 3])
    graph.add_edges_from([(0, 4), (0, 5), (2, 6)])
    rng, roster = np.random.default_rng(0), Roster(tuple(map(str, range(nodes))), (3,))
    inputs = [
        {other: rng.uniform(1, 2) for other in sorted([node, *graph[node]])}
        for node in roster.honest
    ]
    inputs = [{other: w / sum(row.values()) for other, w in row.items()} for row in inputs]
    links = [
        (a, b, w) for a, row in zip(roster.honest, inputs, strict=True) for b, w in row.items()
    ]
    wiring = Wiring.of(Links(*map(np.array, zip(*links, strict=True))), roster, torch.device("cpu"))
    starts = tensor(rng.normal(size=30) + 0.1 * rng.normal(size=(nodes - 1, 30)))
    updates = starts + tensor(0.2 * rng.normal(size=starts.shape))
    forged = {
        g: tensor(rng.normal(size=(len(g.ids), 30))) for g in wiring.groups if g.byzantine_count
    }
    messages = {
        roster.ranks[node]: row
        for group, rows in forged.items()
        for node, row in zip(group.ids, rows, strict=True)
    }

    class Data:
        trainer = types.SimpleNamespace(learning_rate=lambda round: None)

        def losses(self, round, ids, models, origins=None):
            return models.square().sum(2).double()

    defence = Defence(AGGREGATORS.builtins[name](), pre, f=1, data=Data())
    sent = [Forged(group.byzantine_links, rows) for group, rows in forged.items()]
    outbox = Messages.of_updates(wiring, updates)
    outbox.add(sent)
    together, _ = defence.aggregate({}, outbox, Exchange(0, starts))
    for rank, row in list(enumerate(inputs))[:12]:
        x = torch.stack(
            [updates[roster.ranks[node]] if node != 3 else messages[rank] for node in row]
        )
        rule = AGGREGATORS.builtins[name](f=1)
        inbox = rule._single(x, updates[rank], starts[rank], torch.tensor(list(row.values())))
        inbox = dataclasses.replace(inbox, losses=functools.partial(Data().losses, 0))
        alone, _ = Defence(rule, pre).apply(inbox, torch.zeros(1, len(x)))
        assert torch.allclose(together[rank], alone[0], atol=2e-4)


@pytest.mark.parametrize("count", [*range(1, 20), 32, 33, 40])
def test_ranks_agree_with_sorting(count):
    tile = torch.randn(2, count, 400, generator=torch.Generator().manual_seed(count))
    tile[0, 0, :10] = torch.nan
    expected = tile.nan_to_num(torch.inf).sort(1).values
    assert torch.equal(torch.stack(list(kernels.ranked(tile)), 1), expected)
    for cut in range(1, (count + 1) // 2):
        middle = torch.stack(list(kernels.ranked(tile, cut, count - cut)), 1)
        assert torch.equal(middle.sort(1).values, expected[:, cut:-cut])


@pytest.mark.parametrize("count", [9, 60])
def test_distances_survive_tight_clusters_and_wild_rows(count):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(2, 3000, generator=generator)[torch.arange(count) % 2]
    vectors += 1e-5 * torch.randn(count, 3000, generator=generator)
    vectors[0], vectors[1, 7], vectors[2] = 1e12, torch.nan, 1e38
    result = Pool(vectors).squared_distances.numpy()
    expected = definitions.squares(vectors.double().numpy())
    sane = [0, *range(3, count)]
    assert np.allclose(result[sane][:, sane], expected[sane][:, sane], rtol=1e-4, atol=0)
    assert np.isposinf(result[1:3, sane]).all()
