import pytest

from study.analysis.seats import grown_from, placements


@pytest.mark.parametrize(
    ("settings", "distinct"),
    [
        ({"topology": "torus"}, 9),
        ({"topology": "torus", "partition": "iid"}, 1),
        ({"topology": "complete"}, 1),
        ({"topology": "star", "partition": "iid"}, 2),
        ({"topology": "ring", "partition": "iid", "adversary__count": 2}, 4),  # by their distance
        ({"topology": "torus", "partition": "iid", "adversary__count": 2}, 2),
        ({"topology": "torus", "adversary__nodes": [3]}, 1),
    ],
    ids=str,
)
def test_seats_count_once_for_each_way_in_which_they_differ(tiny, settings, distinct):
    assert len(placements(tiny.plan("dl", **settings), most=40)) == distinct


def test_around_a_server_all_seats_are_alike(tiny):
    assert len(placements(tiny.plan("fl", adversary__count=2), most=40)) == 1


def test_further_seats_lie_beside_the_first_or_around_its_neighbour(tiny):
    plan = tiny.plan("dl", topology="ring", adversary__nodes=[4])
    assert grown_from(plan, 2) == [["4", "5"], ["4", "6"]]
