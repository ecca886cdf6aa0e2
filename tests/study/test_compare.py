import numpy as np
import pytest

from study import load_results
from study.compare import compare

REFERENCE = "from the aggregator's reference point"
INCONSISTENCY, SPARSITY = "from inconsistent messages", "from sparsity"
ZERO = pytest.approx([0, 0], abs=1e-9)


def compared(tiny, **settings):
    """The verdict, and each gap by seed."""
    study = compare(tiny.config(rounds=20, **settings), seeds=2)
    gaps = {name: np.array(gap["by_seed"]) for name, gap in study.data["seats"][""].items()}
    return study.findings[0].verdict, gaps


def test_under_the_mean_on_the_complete_graph_only_inconsistency_counts(tiny):
    _, gaps = compared(tiny, attack="noisy", epsilon=0, train__lr=0.1, topology="complete")
    assert gaps["with no attacker"] == ZERO and gaps[REFERENCE] == ZERO and gaps[SPARSITY] == ZERO
    assert min(gaps[INCONSISTENCY]) > 0.003


def test_an_attack_that_sends_everyone_the_same_differs_only_through_sparsity(tiny):
    _, gaps = compared(tiny, attack="label_flip", topology="ring")
    assert gaps[REFERENCE] == ZERO and gaps[INCONSISTENCY] == ZERO
    assert min(abs(gaps[SPARSITY])) > 0.01
    assert min(gaps["with no attacker"]) > 0.05  # a ring mixes the classes slowly


def test_a_rule_that_clips_around_its_own_model_has_a_reference_point_term(tiny):
    settings = {"attack": "noisy", "aggregator": "scclip", "aggregator__tau": 0.05}
    verdict, gaps = compared(tiny, topology="torus", **settings)
    assert min(gaps[REFERENCE]) > 0.02 and min(gaps["under attack, in all"]) > 0.05
    assert verdict.startswith("DL torus takes more damage than FL")
    assert "the largest term is the aggregator's reference point" in verdict


def test_the_ladder_s_terms_sum_to_the_gap_of_real_runs(tiny):
    settings = {"attack": "sign_flip", "aggregator": "scclip", "topology": "torus", "rounds": 20}
    study = compare(tiny.config(**settings), seeds=2)
    gaps = {name: np.array(gap["by_seed"]) for name, gap in study.data["seats"][""].items()}

    def damage(setting, seed):
        control, attacked = (
            tiny.run(setting, seed=seed, **settings | change) for change in ({"attack": "none"}, {})
        )
        assert control.reused and attacked.reused
        return control.summary["accuracy_mean"] - attacked.summary["accuracy_mean"]

    assert gaps["in damage"] == pytest.approx(
        [damage("dl", seed) - damage("fl", seed) for seed in (0, 1)]
    )
    assert sum(gap for name, gap in gaps.items() if name.startswith("from")) == pytest.approx(
        gaps["in damage"]
    )


def test_an_attack_without_an_fl_form_gets_its_dl_rungs_in_both_seats(tiny):
    study = compare(tiny.config(attack="isolation", topology="star"), seeds=1)
    assert all("no FL form" in finding.verdict for finding in study.findings)
    stars = load_results(tiny.out).query("topology == 'star' and attack == 'isolation'")
    assert sorted(stars["adversary.nodes"]) == ["[0]", "[8]"]


def test_two_broken_settings_have_no_winner_whatever_diverged_runs_score(tiny):
    verdict, _ = compared(tiny, attack="non_finite", topology="ring")
    assert verdict.startswith("The attack breaks both FL and DL ring")


def test_identical_results_are_called_so(tiny):
    verdict, _ = compared(tiny, attack="label_flip", topology="complete")
    assert "exactly the damage" in verdict and "inconclusive" not in verdict


def test_a_backdoor_s_success_leads_the_verdict(tiny):
    verdict, _ = compared(tiny, attack="backdoor", topology="ring")
    runs = load_results(tiny.out).query("setting == 'fl' and attack == 'backdoor'")
    assert verdict.startswith(f"The backdoor succeeds {runs.backdoor_success.mean():.1%} of")


def test_training_alone_has_no_attacked_bar(tiny):
    (finding,) = compare(tiny.config(attack="noisy", topology="ring"), seeds=1).findings
    control, attacked = finding.panels[0].series
    assert attacked.x[0] == "training alone" and np.isfinite(control.mean).all()
    assert np.isnan(attacked.mean).tolist() == [True, False, False, False, False]
