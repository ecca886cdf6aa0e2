import logging
import shutil
import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from common.cli import fonts
from common.cli.picture import rendered
from common.errors import InputError
from study import load_results
from study.plot import plot
from study.rendering.styles import Styles
from tests.conftest import ROOT


def looks(figure):
    """By name in the legend, the colour and the marker."""
    (legend,) = figure.legends
    pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): (line.get_color(), line.get_marker()) for text, line in pairs}


def test_a_curve_against_the_byzantine_fraction_starts_with_no_attacker(tiny):
    for count, seed, attack in np.ndindex(3, 2, 2):
        threat = {"attack": ("ipm", "gaussian")[attack], "adversary__count": count}
        tiny.run("dl", seed=seed, aggregator="median", partition="iid", **threat)
    runs = load_results(tiny.out).query("attack != 'gaussian'")
    expected = runs.groupby(runs["adversary.nodes"].str.len()).score_mean.mean()
    for question in ({"attack": "ipm"}, {"lines": "attack"}):
        figure, points = plot(tiny.out, x="adversary.fraction", **question)
        (axes,) = figure.axes
        line = axes.lines[-1]
        assert list(line.get_xdata()) == pytest.approx([0, 1 / 9, 2 / 9])
        assert list(line.get_ydata()) == pytest.approx(list(100 * expected))
        assert list(points["mean"][-3:]) == pytest.approx(list(expected))
    with pytest.raises(InputError, match=r"attack \("):
        plot(tiny.out, x="adversary.count")


def test_the_axes_fit_the_bands(tiny):
    for lr, seed in np.ndindex(2, 4):
        tiny.run("fl", seed=seed, train__lr=(0.1, 0.2)[lr], rounds=15)
    figure, points = plot(tiny.out, x="train.lr", names={"train.lr": "learning rate"})
    assert figure.axes[0].get_xlabel() == "learning rate"
    low, high = 100 * points.low.min(), 100 * points.high.max()
    bottom, top = figure.axes[0].get_ylim()
    assert bottom <= low < high <= top and top - bottom < 1.2 * (high - low) < 50


def test_a_curve_stays_on_one_sample_to_its_end(tiny):
    """So it has no jump at the last round, whose row of metrics.csv is on all the test data."""
    settings = {"eval__every": 2, "eval__samples": 30}
    short, long = (tiny.run("dl", rounds=rounds, **settings) for rounds in (6, 8))
    on_the_sample = long.metrics.groupby("round").score.mean()[:3]
    _, points = plot(tiny.out, rounds=6)
    assert list(points["mean"]) == pytest.approx(list(on_the_sample))
    assert short.summary["score_mean"] != pytest.approx(on_the_sample[6])
    assert list(plot(tiny.out)[1].rounds) == [6, 8]  # as a setting, once it varies


def test_curves_go_over_bytes_and_seconds_and_show_the_damage(tiny):
    control, attacked = (tiny.run("dl", attack=it, topology="ring") for it in ("none", "ipm"))
    by_bytes, by_seconds = (plot(tiny.out, x=x, attack="ipm")[1] for x in ("bytes", "seconds"))
    assert list(by_bytes.bytes) == [round * 18 * 650 * 4 for round in range(1, 6)]
    assert by_seconds.seconds.is_monotonic_increasing
    assert by_seconds.seconds.iloc[-1] == pytest.approx(attacked.summary["seconds_training"])
    scores = [it.metrics.groupby("round").score for it in (control, attacked)]
    damage = plot(tiny.out, value="damage")[1]["mean"]
    assert list(damage) == pytest.approx(list(scores[0].mean() - scores[1].mean()))
    worst = plot(tiny.out, value="worst_node", attack="ipm")[1]["mean"]
    assert list(worst) == pytest.approx(list(scores[1].min()))


def test_damage_goes_on_growing_after_the_attacked_run_has_ended_in_divergence(tiny):
    control, attacked = (tiny.run("fl", attack=it) for it in ("none", "non_finite"))
    assert attacked.summary["rounds"] == 1
    damage = plot(tiny.out, value="damage")[1]["mean"]
    assert list(damage) == pytest.approx(list(control.metrics.groupby("round").score.mean() - 0.1))
    assert len(plot(tiny.out, x="bytes", attack="non_finite")[1]) == 1


def test_a_point_that_was_not_run_is_a_gap_and_a_control_is_a_level(tiny):
    for attack, strengths in (("ipm", (1, 2, 3)), ("sign_flip", (1, 3)), ("none", (None,))):
        for epsilon in strengths:
            tiny.run("fl", attack=attack, epsilon=epsilon)
    level, whole, broken = plot(tiny.out, x="epsilon", lines="attack")[0].axes[0].lines
    assert list(level.get_xdata()) == [1, 3] and len(set(level.get_ydata())) == 1
    assert np.isfinite(whole.get_ydata()).all()
    assert np.isnan(broken.get_ydata()).tolist() == [False, True, False]


def test_a_colour_and_marker_mean_one_thing_in_all_figures(tiny):
    for setting in ("fl", "dl"):
        for rule in ("mean", "median", "krum"):
            for attack in ("none", "ipm"):
                tiny.run(setting, aggregator=rule, attack=attack, rounds=2)
    first = looks(plot(tiny.out, attack="ipm", aggregator=["median", "mean"])[0])
    figure, _ = plot(tiny.out, attack="none", names={"median": "_Ours"})
    second, third = looks(figure), looks(plot(tiny.out, lines="attack", panels="aggregator")[0])
    assert (second["_Ours"], second["mean"]) == (first["median"], first["mean"])
    assert len({colour for colour, _ in [*second.values(), *third.values()]}) == 5
    assert [axes.get_title() for axes in figure.axes] == ["FL", "DL complete"]
    ys = np.concatenate([line.get_ydata() for axes in figure.axes for line in axes.lines])
    for axes in figure.axes:
        assert axes.get_ylim()[0] < ys.min() < ys.max() < axes.get_ylim()[1]
        assert [(it.get_color(), it.get_marker()) for it in axes.lines] == list(second.values())


def test_many_names_share_no_style():
    styles = Styles()
    for first in range(0, 84, 7):
        assert len({it.colour for it in styles.for_figure(range(first, first + 7)).values()}) == 7
    assert len(set(styles.known.values())) == 84


def test_the_command_writes_files_of_a_column_s_width(cli, tiny):
    tiny.run("dl")
    assert cli("study.plot", f"out={tiny.out}", "file=curve").code == 0
    folder = tiny.out / "figures"
    assert Image.open(folder / "curve.png").width == round(3.3 * 300)
    assert b"/MediaBox [ 0 0 237.6 " in (folder / "curve.pdf").read_bytes()
    assert "not a number" in cli("study.plot", f"out={tiny.out}", "x=attack").err
    (folder / "styles.json").write_text('{"mean": ["reddish", "o"]}')
    assert "styles.json must give" in cli("study.plot", f"out={tiny.out}").err


def test_runs_of_format_1_are_plotted_over_rounds_but_have_no_seconds(tiny):
    shutil.copytree(ROOT / "tests" / "format_1", tiny.out)
    assert list(plot(tiny.out)[1].rounds) == [1, 2]
    with pytest.raises(InputError, match="too old"):
        plot(tiny.out, x="seconds")


def test_a_chinese_name_is_drawn_or_else_said_to_need_a_font(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fldl"), "propagate", True)
    fonts._family_with.cache_clear()
    fonts._warn_of_boxes.cache_clear()
    figure = Figure(layout="constrained")
    figure.suptitle("北京 and Zürich")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        rendered(figure)
    has_boxes = any("missing from" in str(it.message) for it in warned)
    assert has_boxes == ("No font on this machine" in caplog.text)
