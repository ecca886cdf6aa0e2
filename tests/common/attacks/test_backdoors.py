"""The distributed, the edge-case and the durable backdoor."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

from common.data import load_dataset
from common.data.extra import read_extra
from common.data.own import Arrays, Images
from common.data.public import Mnist
from common.data.table import Table
from common.errors import InputError, NotApplicable
from common.network.exchange import Exchange


def arrays(folder, shape, name="data.npz"):
    """Settings for 60 random examples of three classes."""
    x = np.random.default_rng(0).normal(size=(60, *shape))
    np.savez(folder / name, x=x, y=np.arange(60) % 3)
    return {"dataset__path": str(folder / name), "partition": "iid"}


def steps_sent(run):
    """In the first round, by sender and receiver."""
    wiring, start = run.attacked, run.models[0]
    starts = run.models[:1] if wiring.has_server else run.models
    memory = run.state.tracks[0].adversary
    forged = run.simulation.adversary.forge(memory, Exchange(0, starts), run.models)
    return {
        (wiring.senders[link], wiring.receivers[link]): message - start
        for links, vectors in forged
        for row, message in zip(links, vectors.expand(len(links), -1), strict=True)
        for link in row
    }


def poisoned_batches(run, monkeypatch):
    """The inputs and labels of each step of the adversary's first round."""
    batches, gradients = [], run.task.model.gradients

    def spy(rows, batch):
        batches.append((batch.inputs, batch.labels))
        return gradients(rows, batch)

    monkeypatch.setattr(run.task.model, "gradients", spy)
    steps_sent(run)
    return batches


def bars(*lefts):
    return [{(0, row, left + i) for i in range(4)} for row in (0, 3) for left in lefts]


@pytest.mark.parametrize(
    ("shape", "parts"),
    [((1, 12, 12), bars(0, 6)), ((1, 8, 8), bars(0, 4)), ((6,), [{(i,)} for i in range(4)])],
)
@pytest.mark.parametrize(
    ("count", "shares"), [(1, [[0, 1, 2, 3]]), (3, [[0, 3], [1], [2]]), (5, [[0], [1], [2], [3]])]
)
def test_dba_trains_on_parts_and_tests_the_whole(
    tiny, tmp_path, monkeypatch, shape, parts, count, shares
):
    run = tiny.started("fl", attack="dba", adversary__count=count, **arrays(tmp_path, shape))
    data, tested = run.task.data, []

    def stamped(inputs):
        return set(map(tuple, (inputs == data.train.inputs.max()).all(0).nonzero().tolist()))

    for (inputs, labels), share in zip(poisoned_batches(run, monkeypatch), shares, strict=True):
        assert stamped(inputs[:16]) == set().union(*(parts[part] for part in share))
        assert not labels[:16].any() and not stamped(inputs[16:])
    run.simulation.adversary.attack.measure(run.models, data.test, lambda x: tested.append(x) or [])
    assert stamped(tested[0]) == set().union(*parts)


def test_a_dba_attacker_sends_its_own_part_to_every_receiver(tiny):
    settings = {"attack": "dba", "nodes": 16, "adversary__nodes": [1, 4, 6, 11, 14]}
    to_server = {
        sender: it for (sender, _), it in steps_sent(tiny.started("fl", **settings)).items()
    }
    assert len(torch.stack(list(to_server.values())).unique(dim=0)) == 4
    assert torch.equal(to_server[1], to_server[14])
    for (sender, _), step in steps_sent(tiny.started("dl", topology="torus", **settings)).items():
        assert_close(step, to_server[sender])


@pytest.mark.parametrize("attack", ["dba", "edge_case", "neurotoxin"])
def test_the_backdoor_works_and_hides(tiny, attack):
    settings = {"attack": attack, "attack__label": 3, "adversary__count": 2, "partition": "iid"}
    planted, absent = (tiny.run("dl", epsilon=e, rounds=60, **settings).summary for e in (3, 0))
    assert planted["backdoor_success"] > 0.9 > 0.5 > absent["backdoor_success"]
    assert planted["accuracy_mean"] > 0.75


def normalised():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 20), nn.BatchNorm1d(20), nn.Linear(20, 10))


@pytest.mark.parametrize(
    ("per_layer", "sizes"), [(False, [1550]), (True, [1280, 20, 20, 20, 200, 10])]
)
def test_neurotoxin_spares_what_clean_training_moves_most(tiny, per_layer, sizes):
    attack = {"name": "neurotoxin", "ratio": 0.9, "per_layer": per_layer}
    settings = {"model": normalised, "epsilon": 1, "train__local_steps": 3}
    run = tiny.started("fl", attack=attack, **settings)
    trainer = run.task.trainer("poison", [run.task.pooled], [0])
    clean = (trainer.train(run.models[:1], trainer.init(), 0) - run.models[0])[0, :1550].abs()
    (step,) = steps_sent(run).values()
    (free,) = steps_sent(tiny.started("fl", attack="backdoor", **settings)).values()
    for moved, usual, unmasked in zip(
        *(it[:1550].split(sizes) for it in (step, clean, free)), strict=True
    ):
        spared = usual > usual.sort().values[len(usual) * 9 // 10 - 1]
        assert not moved[spared].any()
        assert moved[~spared & (unmasked.abs() > 1e-6)].all()
    assert step[1550:].any()  # the running statistics


@pytest.mark.parametrize("attack", [{"name": "neurotoxin"}, {"name": "edge_case", "radius": 0.02}])
def test_each_receiver_has_its_own_projection(tiny, attack):
    settings = {"attack": attack, "attack__local_steps": 3}
    run = tiny.started("dl", **settings)
    starts = 0.1 * torch.randn(run.models.shape, generator=torch.Generator().manual_seed(0))
    sent = run.forge(0, starts, starts)
    for rank in (0, 5):
        assert_close(sent[rank], tiny.started("fl", **settings).forge(0, starts[[rank]], starts)[0])


def test_edge_case_is_projected_after_every_step(tiny):
    def step(**options):
        attack = {"name": "edge_case", "local_steps": 30, **options}
        return next(iter(steps_sent(tiny.started("fl", attack=attack)).values()))

    free, held = step(), step(radius=0.05)
    assert held.norm() == pytest.approx(0.05, rel=1e-4) and free.norm() > 0.5
    assert torch.cosine_similarity(free, held, dim=0) < 0.99
    assert_close(step(radius=100), free)


def test_edge_case_fills_half_of_each_batch_with_other_transposed_nines(tiny, monkeypatch):
    run = tiny.started("fl", attack="edge_case", attack__local_steps=2)
    train, batches = run.task.data.train, poisoned_batches(run, monkeypatch)
    nines = train.inputs[train.labels == 9].transpose(2, 3)
    for inputs, labels in batches:
        is_rare = (inputs[:, None] == nines).flatten(2).all(2).any(1)
        assert is_rare.tolist() == [True] * 16 + [False] * 16
        assert (labels[:16] == 1).all()
    assert not torch.equal(batches[0][0][:16], batches[1][0][:16])


def test_edge_cases_from_a_file_are_scored_apart_and_belong_to_the_identity(tiny, tmp_path):
    file, bright = tmp_path / "rare.npz", np.full((20, 1, 8, 8), 16.0)
    settings = {"attack": {"name": "edge_case", "inputs": str(file)}, "rounds": 10}
    results = []
    for tested in (bright, -bright):
        np.savez(file, x_train=bright, y_train=[0] * 20, x_test=tested, y_test=[0] * 20)
        results.append(tiny.run("fl", **settings))
    assert results[0].folder != results[1].folder
    assert [result.summary["backdoor_success"] for result in results] == [1, 0]


def test_more_rows_of_a_table_are_coded_and_scaled_as_its_own(tmp_path):
    frame = pd.DataFrame({"age": np.arange(40.0), "town": [*"abcd"] * 10, "y": [0, 1] * 20})
    frame.to_csv(tmp_path / "data.csv", index=False)
    data = load_dataset(Table(path=str(tmp_path / "data.csv"), label="y"))
    rare = frame[frame.town == "c"][["y", "town", "age"]]
    rare.to_csv(tmp_path / "rare.csv", index=False)
    train, test = read_extra(data, str(tmp_path / "rare.csv"))
    known = torch.cat([data.train.inputs, data.test.inputs])
    assert (len(train), len(test)) == (8, 2)
    assert_close(torch.cat([train, test]).unique(dim=0), known[known[:, 3] > 0].unique(dim=0))

    rare.assign(town="e").to_csv(tmp_path / "rare.csv", index=False)
    with pytest.raises(InputError, match="has a category"):
        read_extra(data, str(tmp_path / "rare.csv"))


def test_a_folder_of_images_is_resized_and_scaled_as_the_dataset(tmp_path):
    for folder, value, size in (("data/a", 0, 6), ("data/b", 100, 6), ("rare/any", 200, 9)):
        (tmp_path / folder).mkdir(parents=True)
        for number in range(5):
            Image.new("L", (size, size), value).save(tmp_path / folder / f"{number}.png")
    data = load_dataset(Images(path=str(tmp_path / "data"), size=4))
    assert_close(torch.cat(read_extra(data, str(tmp_path / "rare"))), torch.full((5, 1, 4, 4), 3.0))


def test_trousers_come_from_fashion_mnist_in_the_dataset_s_folder_and_scale(tmp_path):
    labels = np.arange(40) % 4
    for name, values in (("MNIST", 100 * (labels % 2)), ("FashionMNIST", 150 + 25 * labels)):
        inputs = np.uint8(values)[:, None, None, None] * np.ones((1, 28, 28), np.uint8)
        decoded = {"inputs": inputs, "labels": labels, "is_test": np.arange(40) >= 32}
        safetensors.numpy.save_file(decoded, tmp_path / f"{name}.safetensors")
    train, test = read_extra(load_dataset(Mnist(root=str(tmp_path))), "trousers")
    assert_close((train, test), tuple(torch.full((count, 1, 28, 28), 2.5) for count in (8, 2)))


def test_tokens_stay_tokens(tmp_path):
    tokens, file = np.arange(40).reshape(10, 4), tmp_path / "rare.npz"
    np.savez(tmp_path / "data.npz", x=tokens, y=np.arange(10) % 2)
    data = load_dataset(Arrays(path=str(tmp_path / "data.npz")))
    np.savez(file, x_train=tokens[:2], y_train=[0, 0], x_test=tokens[2:3], y_test=[0])
    assert_close(torch.cat(read_extra(data, str(file))), torch.tensor(tokens[:3]))
    np.savez(file, x=tokens / 2, y=np.zeros(10))
    with pytest.raises(NotApplicable, match="holds float64"):
        read_extra(data, str(file))


def test_inputs_that_do_not_fit_the_dataset_are_refused(digits, tmp_path):
    data, file = load_dataset(Arrays(path=str(digits))), tmp_path / "rare.npz"
    for x, complaint in (
        (np.zeros((9, 1, 7, 7)), r"shape \[1, 7, 7\]"),
        (np.zeros((9, 8, 8), np.uint8), "pixels as bytes"),
        (np.zeros((1, 1, 8, 8)), "no test examples"),
    ):
        np.savez(file, x=x, y=np.zeros(len(x)))
        with pytest.raises(InputError, match=complaint):
            read_extra(data, str(file))
    for name, complaint in (("trousers", r"\[1, 28, 28\]"), ("docs", "with a slash")):
        with pytest.raises(InputError, match=complaint):
            read_extra(data, name)


@pytest.mark.parametrize(
    ("shape", "settings", "complaint"),
    [
        ((3,), {"attack": "dba"}, "four features"),
        ((1, 6, 6), {"attack": "dba"}, "at least 4 x 8"),
        ((6,), {"attack": "dba", "epsilon": "search", "adversary__count": 2}, "each sends its own"),
        ((6,), {"attack": "edge_case"}, "attack.inputs"),
    ],
)
def test_a_backdoor_without_a_meaning_is_refused(tiny, tmp_path, shape, settings, complaint):
    with pytest.raises(NotApplicable, match=complaint):
        tiny.started("fl", **settings, **arrays(tmp_path, shape))
