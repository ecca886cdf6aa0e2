"""A rule and an attack that serve all receivers in one call:

python -m dl.main aggregator=examples/subclasses.py:NearestHalf attack=alie model=linear
python -m fl.main attack=examples/subclasses.py:Swap attack.source=3 attack.goal=8 model=linear
"""

from common.aggregators import Aggregator
from common.attacks import Attack


class NearestHalf(Aggregator):
    """The mean of the half of the inputs that lie nearest the receiver's own model."""

    sees = "distances"
    stateful = False

    def weigh(self, inbox):
        return inbox.radii <= inbox.radii.median(dim=1, keepdim=True).values


class Swap(Attack):
    """Trains on data in which one class is labelled as another, and boosts the step."""

    def __init__(self, source: int = 1, goal: int = 7, epsilon: float = 5.0):
        self.source, self.goal, self.epsilon = source, goal, epsilon

    def forge(self, view):
        start = view.honest.start
        return start.lerp(view.trained(start, poison=self.relabel), self.epsilon)

    def relabel(self, inputs, labels):
        return inputs, labels.masked_fill(labels == self.source, self.goal)

    def measure(self, models, held_out, predict):
        logits = predict(held_out.inputs[held_out.labels == self.source])
        return {"swapped": [(each.argmax(1) == self.goal).float().mean().item() for each in logits]}
