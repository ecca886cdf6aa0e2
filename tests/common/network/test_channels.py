import pytest
import scipy.stats
import torch
from torch.testing import assert_close

from common.errors import InputError
from common.network.channels import Channel, Clip, Gaussian, Quantize, TopK

STEPS = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))


def send(stage, steps=STEPS, memory=None, round=0):
    return Channel([stage]).send(
        steps, range(len(steps)), {} if memory is None else memory, "model", round
    )


def signs(step):
    return step.sign() * step.abs().mean(), len(step) / 8 + 4


def test_top_k_sends_the_largest_and_in_time_all_the_rest():
    memory, stage = {}, TopK(fraction=0.1)
    first = send(stage, memory=memory).steps
    assert torch.equal(first, STEPS * (STEPS.abs() >= STEPS.abs().sort().values[:, -100, None]))
    later = [send(stage, 0 * STEPS, memory).steps for _ in range(9)]
    assert torch.equal(first + sum(later), STEPS)
    forgetful, memory = TopK(error_feedback=False), {}
    send(forgetful, memory=memory)
    assert not send(forgetful, 0 * STEPS, memory).steps.any()


def test_quantize_uses_its_levels_without_bias():
    draws = torch.stack([send(Quantize(bits=3), round=round).steps for round in range(400)])
    levels = 3 * draws / STEPS.abs().amax(1, keepdim=True)
    assert levels.round(decimals=4).unique().tolist() == [-3, -2, -1, 0, 1, 2, 3]
    assert (draws.mean(0) - STEPS).square().mean().sqrt() < 0.035  # rounding alone gives 0.3


def test_clip_and_gaussian():
    steps = STEPS * torch.tensor([[1e-3], [1], [5]])
    assert_close(
        send(Clip(tau=2), steps).steps, steps * (2 / steps.norm(dim=1, keepdim=True)).clamp(max=1)
    )
    noise = (send(Gaussian(std=0.5)).steps - STEPS) / 0.5
    assert scipy.stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert (torch.corrcoef(noise) - torch.eye(3)).abs().max() < 0.1


@pytest.mark.parametrize("attack", ["none", "alie", "gaussian"])
@pytest.mark.parametrize(
    "channel", ["top_k", "quantize", {"name": "clip", "tau": 0.02}, "gaussian", signs]
)
def test_consistent_gossip_on_the_complete_graph_is_fl(tiny, channel, attack):
    settings = {"attack": attack, "adversary__consistent": True, "rounds": 3}
    federated = tiny.models("fl", channel=[channel], **settings)
    assert_close(tiny.models("dl", channel=[channel], **settings), federated)
    assert (federated - tiny.models("fl", **settings)).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("channel", "size"),
    [
        (["clip", "gaussian"], 650 * 4),
        (["top_k"], 65 * 8),
        ([{"name": "quantize", "bits": 4}], 325 + 4),
        (["top_k", "quantize"], 65 * 5 + 4),
        ([signs], 82 + 4),
    ],
)
def test_traffic_is_what_was_sent(tiny, channel, size):
    def sent(setting, **settings):
        result = tiny.run(setting, channel=channel, attack="noisy", topology="ring", **settings)
        assert result.metrics.bytes.max() == result.summary["bytes_total"]
        return result.summary["bytes_total"] / 5

    assert sent("dl") == 18 * size
    assert sent("fl") == 9 * size + 9 * 2600
    assert sent("dl", network__gossip_steps=3) == 18 * (size + 2 * 2600)
    assert sent("dl", algorithm="gradient_tracking") == 2 * 18 * size


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_a_byzantine_message_has_the_same_format_but_is_not_clipped(tiny, setting):
    steps = []

    def rule(updates, start):
        steps.append(updates - start)
        return updates.mean(0)

    channel = [{"name": "clip", "tau": 0.01}, "top_k"]
    tiny.models(setting, aggregator=rule, attack="gaussian", channel=channel, rounds=1)
    assert (steps[0] != 0).sum(1).tolist() == [65] * 9
    assert steps[0][:8].norm(dim=1).max() < 0.0101 and steps[0][8].norm() > 10


def test_a_plugin_keeps_state_for_each_node_and_binds_attackers_only_as_a_format(tiny):
    class Lagging:
        def __init__(self):
            self.last = None

        def __call__(self, step):
            sent, self.last = 0 * step if self.last is None else self.last, step
            return sent

    settings = {"topology": "alone", "channel": [Lagging], "rounds": 2}
    assert_close(tiny.models("dl", **settings), tiny.models("dl", topology="alone", rounds=1))
    assert tiny.models("fl", channel=[Lagging], attack="state_override", rounds=1).norm() < 1e-5


def test_noise_after_an_encoding_is_refused(tiny):
    with pytest.raises(InputError, match="Put clip and gaussian first"):
        tiny.run("dl", channel=["top_k", "gaussian"])


def test_the_command_line_sets_a_stage_s_options(cli, tiny):
    shown = cli(
        "dl.main",
        *tiny.overrides,
        "channel=[top_k,quantize]",
        "channel.bits=4",
        "channel.fraction=0.2",
    )
    assert "top_k (fraction=0.2, error_feedback=True) > quantize (bits=4)" in shown.out
    assert f"{5 * 56 * (130 * 4.5 + 4) / 1000:.1f} kB" in shown.out
    assert shown.code == 0
