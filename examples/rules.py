"""Two aggregators, each written for one receiver. They run unchanged in FL and DL:

python -m fl.main aggregator=examples/rules.py:nearest_to_median attack=alie
python -m dl.main aggregator=examples/rules.py:Reputation aggregator.memory=0.8 attack=alie
"""

import torch


def nearest_to_median(updates, f):
    """The mean of the n - f inputs nearest the coordinate-wise median."""
    median = updates.nanmedian(dim=0).values
    distances = (updates - median).norm(dim=1).nan_to_num(torch.inf)
    kept = distances.argsort()[: len(updates) - f]
    return updates[kept].mean(dim=0)


nearest_to_median.needs = (2, 1)  # n >= 2f + 1, checked for every receiver before training


class Reputation:
    """Drops the f senders that have been farthest from this receiver lately.

    Each receiver gets its own instance.
    """

    needs = (2, 1)

    def __init__(self, memory: float = 0.9):
        self.memory = memory
        self.remoteness = {}

    def __call__(self, updates, own, senders, f):
        distances = (updates - own).norm(dim=1).nan_to_num(1e30, 1e30)
        for sender, distance in zip(senders, distances.tolist(), strict=True):
            past = self.remoteness.get(sender, distance)
            self.remoteness[sender] = self.memory * past + (1 - self.memory) * distance
        remoteness = distances.new_tensor([self.remoteness[sender] for sender in senders])
        kept = remoteness.argsort()[: len(updates) - f]
        weights = torch.zeros_like(distances).index_fill(0, kept, 1 / len(kept))
        return updates[kept].mean(dim=0), weights  # returning weights fills byzantine_weight
