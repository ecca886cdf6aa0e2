"""What a person sees in the terminal. Names that users chose are never read as markup."""

import logging
import math
import os
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from common.compute.hardware import return_free_memory
from common.errors import listing
from common.learning.metrics import NAMES
from common.run.plan import Plan
from common.run.simulation import Simulation
from common.store.results import SCORED, Result

_CONSOLE: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
_MOST_ROWS = 40
_SMALL_GAIN = 0.1  # of the way from the best constant to a perfect score
_PERCENT, _NUMBER = "{:.1%}".format, "{:.3g}".format
_COLUMNS = {
    "score": _PERCENT,
    "accuracy": _PERCENT,
    "balanced_accuracy": _PERCENT,
    "site_score": _PERCENT,
    "rmse": _NUMBER,
    "loss": _NUMBER,
    "consensus_distance": _NUMBER,
    "target_distance": _NUMBER,
    "backdoor_success": _PERCENT,
    "byzantine_weight": _NUMBER,
}


class Bold(str):
    """A table's cell."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Nobody is reading any more, as after `| head`. The work goes on."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


console = _Console(**_CONSOLE)
errors = _Console(stderr=True, **_CONSOLE)


def say(text: str = "", to: Console = console, style: str | None = None) -> None:
    to.print(_printable(text), soft_wrap=True, style=style)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are text, the others numbers."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, name in enumerate(header):
        grid.add_column(
            _printable(name), justify="left" if column < left else "right", overflow="fold"
        )
    for row in rows:
        texts = (Text(_printable(str(it)), "bold" if isinstance(it, Bold) else "") for it in row)
        grid.add_row(*texts)
    (console if console.is_terminal else _Console(width=400, **_CONSOLE)).print(grid)


def width() -> int:
    """That of the terminal, or for a file what most screens show."""
    return console.width if console.is_terminal else 160


def show_logs() -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(record.getMessage(), errors if record.levelno >= logging.WARNING else console)

    log = logging.getLogger("fldl")
    log.handlers, log.propagate = [Handler()], False
    log.setLevel(logging.INFO)


def size(count: float) -> str:
    unit = min(4, int(math.log10(max(count, 1)) // 3))
    return f"{count / 1000**unit:.1f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def described(choice: Mapping[str, Any]) -> str:
    options = [
        f"{k}={v}"
        for k, v in choice.items()
        if k not in ("name", "source", "checksum", "weights") and v is not None
    ]
    return choice["name"] + (f" ({', '.join(options)})" if options else "")


def defence_of(settings: Mapping[str, Any]) -> str:
    rules = [settings[key] for key in ("aggregator", "strategy") if key in settings]
    return " > ".join(map(described, [*settings.get("pre", ()), *rules]))


def header(plan: Plan, simulation: Simulation) -> None:
    config, data = plan.config, simulation.task.data
    settings, where = plan.settings, "FL on Flower"
    if "topology" in settings:
        where = f"DL on {described(settings['topology'])}, {plan.mixing} mixing"
    extent = f"{len(plan.roster.names)} nodes, {config.rounds} rounds, seed {config.seed}"
    examples = f"{len(data.train):,} training and {len(data.test):,} test examples"
    task = f"{len(data.classes)} classes" if data.classes else "a regression"
    split = f"{task}, split {described(settings['partition'])}"
    oracle = ", an oracle: it is told who is Byzantine" if plan.oracle else ""
    lines = {
        "Setting": f"{where}; {extent}, {plan.device}",
        "Dataset": f"{plan.dataset.name}: {examples}, {split}",
        "Model": f"{described(settings['model'])}, {simulation.task.model.size:,} parameters",
        "Aggregator": defence_of(settings) + oracle,
        "Byzantine": _adversary_of(plan, simulation),
    }
    if len(data.classes) == 2 and config.judged_by in ("recall", "f1"):
        lines["Metric"] = f"{NAMES[config.judged_by]} of the class '{data.classes[1]}'"
    if conditions := _conditions_of(plan):
        lines["Network"] = "; ".join(conditions)
    for name, line in lines.items():
        say(f"{name:<11} {line}")
    notes([plan])
    if simulation.task.data.train.inputs.is_floating_point() and plan.load_data().standardised:
        say(f"{'Note':<11} The model takes no integers, so the inputs were standardised.")


def _conditions_of(plan: Plan) -> list[str]:
    """Those that are not the default."""
    conditions = [f"{k} {v}" for k, v in plan.network.model_dump(exclude_defaults=True).items()]
    if plan.channel:
        conditions.append("channel " + " > ".join(described(it.settings()) for it in plan.channel))
    return conditions + ([] if plan.config.algorithm == "plain" else ["gradient tracking"])


def _adversary_of(plan: Plan, simulation: Simulation) -> str:
    threat = plan.config.adversary
    who = f"node {listing(plan.roster.byzantine_names)}"
    if not simulation.adversary:
        return f"{who}, absent: this is the control" if plan.roster.byzantine else "none"
    who = "the server" if threat.server else who
    attack = (
        plan.settings["attack"] | {"epsilon": plan.epsilon} | simulation.adversary.attack.facts()
    )
    sees = "every update" if threat.knowledge == "omniscient" else "only what is sent to it"
    facts = [f"{who} runs {described(attack)}", f"{threat.knowledge}, sees {sees}"]
    if plan.settings["adversary"].get("consistent"):
        facts.append("one message for all")
    if threat.start:
        facts.append(f"{'honest' if threat.server else threat.before} until round {threat.start}")
    return "; ".join(facts)


def notes(plans: Sequence[Plan]) -> None:
    """Those that hold for every plan."""
    for note in plans[0].notes:
        if all(note in plan.notes for plan in plans):
            say(f"{'Note':<11} {note}")


def closing(result: Result) -> None:
    summary = result.summary
    rows = [row for row in result.rows if row["round"] == summary["rounds"]]
    hidden = {result.metric} | (set() if summary["classes_skewed"] else {"balanced_accuracy"})
    columns = [key for key in _COLUMNS if key in rows[0] and key not in hidden]
    if len(rows) > _MOST_ROWS:
        say(f"\nThe worst {_MOST_ROWS} of {len(rows):,} nodes. metrics.csv has all.")
        rows = sorted(rows, key=lambda row: row["score"])[:_MOST_ROWS]
    names = [key.replace("score", NAMES[result.metric]).replace("_", " ") for key in columns]
    table(["node", *names], ([row["node"], *(_cell(row, key) for key in columns)] for row in rows))
    milliseconds, sent = float(_NUMBER(summary["ms_per_round"])), size(summary["bytes_total"])
    say(f"{outcome(result)}; {milliseconds:g} ms a round, {sent} sent.")
    say(against_constant([result]))
    if result.status == "diverged":
        say(summary["reason"])
    if short := summary["rounds_short"]:
        say(f"In {short} rounds a receiver had too few inputs for its rule, and took none of them.")
    if outnumbered := summary["rounds_over_f"]:
        say(f"In {outnumbered} rounds a receiver had more Byzantine inputs than f.")
    if lowered := summary.get("f_lowered"):
        say(
            f"Short of inputs without the Byzantine nodes, so f was lowered at: {listing(lowered)}."
        )
    say(f"{'Reused result' if result.reused else 'Result'}: {result.folder}")


def _cell(row: Mapping[str, Any], key: str) -> str:
    return "-" if math.isnan(row[key]) else _COLUMNS[key](row[key])


def against_constant(results: Sequence[Result]) -> str:
    """For one run, or for one control over its seeds."""
    text = f"The best constant prediction scores {results[0].summary['score_baseline']:.1%}."
    if not (futility := futility_of(results)):
        return text
    fix = "Try more rounds, or another train.lr"
    if results[0].summary["classes_skewed"]:
        fix = "The classes are skewed: try metric=auc, or train.class_weights=balanced"
    return f"{text} The control does {futility}, so damage means little. {fix}."


def futility_of(results: Sequence[Result]) -> str:
    """For a control, "no better" or "hardly better" than the best constant, if it is."""
    baseline = results[0].summary.get("score_baseline")
    if results[0].settings["attack"]["name"] != "none" or baseline is None:
        return ""
    gain = statistics.fmean(result.summary["score_mean"] for result in results) - baseline
    if gain < 1e-9:
        return "no better"
    return "hardly better" if gain < _SMALL_GAIN * (1 - baseline) else ""


def outcome(result: Result) -> str:
    summary = result.summary
    if result.status not in SCORED:
        return f"{result.status}: {summary['reason']}"
    metric = NAMES[result.metric]
    text = f"{metric} {summary['score_mean']:.1%} mean, {summary['score_worst']:.1%} worst"
    if "victim" in summary:
        text += f", {summary['score_victim']:.1%} at the victim, node {summary['victim']}"
    if result.status == "diverged":
        text += " (a diverged node scores chance)"
    return f"{result.status}: {text}"


def ensure_picture(result: Result) -> None:
    if result.status in SCORED and not (result.folder / "run.png").exists():
        return_free_memory()  # or the run's peak would be here
        from common.cli.picture import draw_run  # matplotlib is slow to import

        draw_run(result)


def _printable(text: str) -> str:
    """Control characters in a name could otherwise steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)
