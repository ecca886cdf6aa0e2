import re
import shlex
import sys

import pytest
import torch
from torch.testing import assert_close

from common.aggregators import Aggregator, check_aggregator
from common.errors import InputError, NotApplicable
from examples import rules
from study import load_results
from tests.conftest import ROOT

EXAMPLE_COMMANDS = [
    line
    for file in sorted(ROOT.glob("examples/*.py"))
    for line in re.findall("^python -m (.*)", file.read_text(), re.M)
]


@pytest.mark.parametrize("command", EXAMPLE_COMMANDS)
def test_the_examples_run_as_their_docstrings_say(cli, tiny, command):
    module, *arguments = shlex.split(command)
    if module.startswith("study"):
        arguments += ["seeds=1"]
    if "finetune_images" in command:  # whose weights are a download
        arguments += ["model.backbone=test_resnet", "model.pretrained=false", "model.size=16"]
    shown = cli(module, *tiny.overrides, *arguments)
    assert (shown.code, shown.err) == (0, "")
    assert re.search("finished|Verdict", shown.out)


@pytest.mark.parametrize("setting", ["fl", "dl"])
def test_plugins_for_one_receiver_equal_the_built_ins(tiny, setting):
    def scclip(vectors, own, weights, tau=1.0):
        vectors -= own  # edits a copy
        return own + weights @ (vectors * (tau / vectors.norm(dim=1, keepdim=True)).clamp(max=1))

    def override(honest, weights, byzantine_weight):
        return (-(weights @ honest) / byzantine_weight).numpy()

    settings = {
        "topology": "scale_free",
        "mixing": "metropolis",
        "aggregator__tau": 0.05,
        "adversary__count": 2,
    }
    built_in = tiny.models(setting, aggregator="scclip", attack="state_override", **settings)
    assert_close(tiny.models(setting, aggregator=scclip, attack=override, **settings), built_in)


def test_each_receiver_keeps_its_own_state(tiny):
    class Counter:
        def __init__(self):
            self.sizes = []

        def __call__(self, updates):
            self.sizes.append(len(updates))
            return torch.full_like(updates[0], sum(self.sizes))

    assert (
        tiny.models("dl", aggregator=Counter, topology="star", rounds=3)[:, 0].tolist()
        == [24] + [6] * 7
    )


def test_editing_a_plugin_or_its_helper_invalidates_its_results(tiny, tmp_path):
    rule, helper = tmp_path / "rule.py", tmp_path / "my_helper.py"
    rule.write_text(
        "def rule(updates):\n    from my_helper import SCALE\n    return SCALE * updates.mean(0)\n"
    )
    helper.write_text("SCALE = 1\n")

    def run():
        return tiny.run("dl", aggregator=f"{rule}:rule")

    assert [run().reused, run().reused] == [False, True]
    helper.write_text("SCALE = 0.0\n")
    assert run().summary["model_norm"] == 0
    rule.write_text(rule.read_text().replace("SCALE * ", ""))
    assert run().summary["model_norm"] > 0


def test_a_subclass_is_told_f(tiny):
    class Telling(Aggregator):
        def aggregate(self, inbox):
            return torch.full_like(inbox.own, inbox.f), None

    assert (tiny.models("dl", aggregator=Telling, adversary__count=2, rounds=1) == 2).all()


def test_options_that_are_not_finite_give_different_runs(tiny, tmp_path):
    (tmp_path / "rule.py").write_text("def rule(updates, limit=None): ...")
    rules = [
        {"name": f"{tmp_path}/rule.py:rule", "limit": v} for v in (None, torch.inf, -torch.inf)
    ]
    assert len({tiny.plan("dl", aggregator=rule).folder for rule in rules}) == 3


def test_a_type_that_is_imported_only_for_type_checkers_is_not_needed(tiny, tmp_path):
    signature = "def rule(updates: Tensor, scale: Real = 1, shift: float = 0) -> Tensor:"
    (tmp_path / "rule.py").write_text(f"{signature} return updates[0] * scale + shift")
    rule = {"name": f"{tmp_path}/rule.py:rule", "scale": 0, "shift": 2}
    assert (tiny.models("dl", aggregator=rule, rounds=1) == 2).all()
    with pytest.raises(InputError, match=r"aggregator\.shift"):
        tiny.models("dl", aggregator=rule | {"shift": "far"})


def test_a_live_object_is_never_reused(tiny):
    assert not any(tiny.run("dl", aggregator=rules.nearest_to_median).reused for _ in range(2))


def test_a_plugin_s_randomness_is_seeded(tiny):
    def attack(honest):
        return torch.randn(honest.shape[1])

    assert torch.equal(tiny.models("dl", attack=attack), tiny.models("dl", attack=attack))


def test_a_plugin_s_strength_can_be_searched(tiny):
    settings = {"attack": "examples/attack.py:stale_echo", "rounds": 1}
    assert_close(
        tiny.models("dl", epsilon="search", **settings), tiny.models("dl", epsilon=10, **settings)
    )


def test_a_plugin_s_faults_are_named(tiny):
    with pytest.raises(NotApplicable, match="nearest_to_median needs at least 2f"):
        tiny.run("dl", aggregator="examples/rules.py:nearest_to_median", topology="star")
    with pytest.raises(InputError, match="Did you mean 'Reputation'"):
        tiny.run("dl", aggregator="examples/rules.py:reputation")
    with pytest.raises(InputError, match=r"must return a vector of shape \[650\], not \[8, 650\]"):
        tiny.run("dl", aggregator=lambda updates: updates)


def test_the_helper_passes_the_examples_and_catches_each_fault():
    check_aggregator(rules.nearest_to_median)
    check_aggregator(rules.Reputation)
    faulty = {
        "shape": lambda updates: updates.median(0).values[:-1],
        "changes its input": lambda updates: updates.nan_to_num_().median(0).values,
        "order": lambda updates: updates[:3].median(0).values,
        "at nan blow up": lambda updates: updates.median(0).values,
    }
    for message, rule in faulty.items():
        with pytest.raises(AssertionError, match=message):
            check_aggregator(rule)


def test_two_plugins_never_share_a_helper(tiny, tmp_path):
    for version in (1, 0):
        (folder := tmp_path / f"v{version}" / "tools").mkdir(parents=True)
        (folder / "numbers.py").write_text(f"SCALE = {version}\n")
        (folder / "__init__.py").write_text("from .numbers import SCALE\n")
        (folder.parent / "helper.py").write_text("import tools.numbers\nSCALE = tools.SCALE\n")
        (folder.parent / "rule.py").write_text(
            "def rule(updates):\n    import helper\n    return helper.SCALE * updates.mean(0)\n"
        )
    path = list(sys.path)
    norms = [
        tiny.run("dl", aggregator=f"{tmp_path}/v{version}/rule.py:rule", seed=seed)
        for seed, version in enumerate((1, 0, 1))
    ]
    assert [result.summary["model_norm"] > 0 for result in norms] == [True, False, True]
    assert sys.path == path and "helper" not in sys.modules


@pytest.mark.parametrize(
    "options", [(lambda x: x, lambda x: 0 * x), ([torch.ones(1)], [torch.zeros(1)])]
)
def test_an_option_that_text_cannot_describe_is_never_reused(tiny, tmp_path, options):
    (tmp_path / "rule.py").write_text(
        "def rule(updates, how=None):\n"
        "    return how(updates.mean(0)) if callable(how) else how[0] * updates.mean(0)\n"
    )
    results = [
        tiny.run("dl", aggregator={"name": f"{tmp_path}/rule.py:rule", "how": how})
        for how in options
    ]
    assert [result.summary["model_norm"] > 0 for result in results] == [True, False]


@pytest.mark.parametrize(
    ("key", "code"),
    [
        ("aggregator", "def mine(updates): sys.exit(0)"),
        ("model", "def mine(): sys.exit(0)"),
        ("topology", "def mine(nodes): raise SystemExit"),
    ],
)
def test_a_plugin_that_exits_has_failed_and_the_sweep_goes_on(cli, tiny, tmp_path, key, code):
    (tmp_path / "quit.py").write_text(f"import sys\n{code}\n")
    other = {"aggregator": "mean", "model": "linear", "topology": "ring"}[key]
    shown = cli("dl.main", "-m", *tiny.overrides, f"{key}={tmp_path}/quit.py:mine,{other}")
    assert shown.code == 1 and "called sys.exit" in shown.err
    assert sorted(load_results(tiny.out).status) == ["failed", "finished"]


def test_a_sweep_may_cross_a_plugin_s_option_with_another_rule(cli, tiny):
    crossed = ["-m", *tiny.overrides, "aggregator=examples/rules.py:Reputation,scclip"]
    assert cli("dl.main", *crossed, "aggregator.memory=0.5").code == 0
    assert load_results(tiny.out)["aggregator.memory"].dropna().tolist() == [0.5]
    assert tiny.run("dl", aggregator="scclip").reused
    assert "Did you mean" in cli("dl.main", *crossed, "aggregator.memroy=0.5").err
