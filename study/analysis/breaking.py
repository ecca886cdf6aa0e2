"""The fewest Byzantine nodes that break a rule."""

from common.errors import InputError
from study.analysis.candidates import ONE_STEP, without_planning
from study.analysis.runs import Changes
from study.analysis.search import MEAN, Search, control_of
from study.analysis.seats import grown_from
from study.analysis.tasks import Task, runs_of
from study.analysis.verdicts import is_broken


def find_breaking_point(search: Search) -> Task[None]:
    """Under the worst attack found and the adaptive search, with f rising along."""
    worst = without_planning(search.worst[MEAN])
    plan = search.plan(worst)
    attacks = [worst, {"attack": ONE_STEP, "epsilon": None}]
    search.breaks = "never"
    for count in range(1, len(plan.roster.names)):
        groups = {}
        for number, nodes in enumerate(grown_from(plan, count)):
            seats: Changes = {"adversary.nodes": nodes}
            seats |= {"adversary.count": None, "adversary.fraction": None}
            try:
                for name, changes in enumerate([control_of(seats), *attacks]):
                    groups[number, name] = [search.trial(changes | seats)]
            except InputError:  # so few would make a node without data honest
                continue
        runs = yield from runs_of(groups)
        controls = {number: each for (number, name), each in runs.items() if not name}
        if any(is_broken(controls[number], each) for (number, name), each in runs.items() if name):
            search.breaks = str(count)
            return
        if not all(each.scored for each in controls.values()):
            search.breaks = f"{count} (too few inputs)"
            return
