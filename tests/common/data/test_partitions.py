import numpy as np
import pytest

from common.config import Choice
from common.data.partition import PARTITIONS


@pytest.mark.parametrize("name", PARTITIONS.builtins)
def test_a_partition_uses_every_example_once_and_leaves_no_node_empty(name):
    for seed, nodes in enumerate((1, 3, 8, 10)):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(np.arange(60) % 10)
        shards = PARTITIONS.choose(Choice(name=name, alpha=0.01)).call_with(
            labels=labels, nodes=nodes, rng=rng
        )
        assert sorted(np.concatenate(shards)) == list(range(60))
        assert len(shards) == nodes and min(map(len, shards)) > 0


def test_partitions_by_label():
    labels = np.array([2, 0, 1, 3, 0, 2, 1, 3])
    assert [labels[s].tolist() for s in PARTITIONS.builtins["by_class"](labels, 2)] == [
        [0, 0, 1, 1],
        [2, 2, 3, 3],
    ]
    assert [set(labels[s]) for s in PARTITIONS.builtins["whole_classes"](labels, 3)] == [
        {0, 3},
        {1},
        {2},
    ]
