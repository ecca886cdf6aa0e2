"""Byzantine nodes that each send their own message."""

import pytest
import torch
from torch.testing import assert_close

from common.attacks import Attack
from common.errors import InputError, NotApplicable

BYZANTINE = [1, 4, 6]
SERVER = 99


def signed(honest, count, receiver):
    """Its first coordinate tells the row, and its second the receiver."""
    messages = honest[:1].repeat(count, 1)
    messages[:, 0], messages[:, 1] = torch.arange(count), SERVER if receiver is None else receiver
    return messages


class Numbered(Attack):
    """Its first coordinate tells the attacker."""

    def forge(self, view):
        messages = view.honest.mean[:, None].repeat(1, view.byzantine_count, 1)
        messages[:, :, 0] = torch.tensor(view.attackers)
        return messages


def received(tiny, setting, consistent=False, **settings):
    """What each receiver's rule gets from each Byzantine sender, as its first two coordinates."""
    heard = {}

    def listen(updates, senders, own_index):
        receiver = SERVER if own_index is None else senders[own_index]
        pairs = zip(senders, updates[:, :2].tolist(), strict=True)
        heard[receiver] = {sender: it for sender, it in pairs if sender in BYZANTINE}
        return updates.mean(0)

    adversary = {"nodes": BYZANTINE, "consistent": consistent}
    tiny.played(setting, aggregator=listen, adversary=adversary, nodes=16, rounds=1, **settings)
    return heard


def test_in_fl_each_client_sends_its_row(tiny):
    expected = {node: [row, SERVER] for row, node in enumerate(BYZANTINE)}
    assert received(tiny, "fl", attack=signed) == {SERVER: expected}


@pytest.mark.parametrize("topology", ["complete", "torus"])
@pytest.mark.parametrize("knowledge", ["omniscient", "local"])
def test_in_dl_each_receiver_gets_a_row_from_each_attacker_that_it_hears(tiny, topology, knowledge):
    heard = received(tiny, "dl", attack=signed, topology=topology, adversary__knowledge=knowledge)
    assert {len(it) for it in heard.values()} == ({3} if topology == "complete" else {0, 1, 2, 3})
    for receiver, messages in heard.items():
        assert list(messages.values()) == [[row, receiver] for row in range(len(messages))]


def test_a_consistent_attacker_sends_all_its_neighbours_its_row_for_the_server(tiny):
    heard = received(tiny, "dl", consistent=True, attack=signed, topology="torus")
    sent = {(sender, *it) for messages in heard.values() for sender, it in messages.items()}
    assert sent == {(node, row, SERVER) for row, node in enumerate(BYZANTINE)}


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_a_subclass_is_told_which_attackers_send(tiny, setting):
    heard = received(tiny, setting, attack=Numbered, topology="torus")
    sent = {(sender, it[0]) for messages in heard.values() for sender, it in messages.items()}
    assert sent == {(node, number) for number, node in enumerate(BYZANTINE)}


@pytest.mark.parametrize("attack", [signed, "dba"])
def test_consistent_gossip_on_the_complete_graph_is_still_fl(tiny, attack):
    settings = {"attack": attack, "adversary": {"nodes": BYZANTINE, "consistent": True}}
    assert_close(tiny.models("dl", **settings), tiny.models("fl", **settings))


def test_a_wrong_number_of_rows_and_a_search_are_refused(tiny):
    with pytest.raises(InputError, match=r"not \[2, 650\]"):
        tiny.played("fl", attack=lambda honest: honest[:2], adversary__count=3)
    with pytest.raises(NotApplicable, match="returns one each"):
        tiny.played(
            "fl", attack=lambda honest, epsilon: honest[:3], epsilon="search", adversary__count=3
        )
