"""The entry point of a command that only reads the store, for which a setting is a filter."""

from collections.abc import Callable
from typing import Any

from common.cli import display, explain
from common.cli.entry import argument_parser, errors_as_messages
from common.cli.overrides import parse
from common.config import Section, assign
from common.errors import InputError

_FILTERS = "Any other key is a filter, such as topology=torus or attack=none,noisy."


def query_entry_point(work: Callable[..., None], about: str | None, options: type[Section]) -> None:
    """`work` gets the options and the filters. Values with commas come as tuples."""
    parser = argument_parser(about, "\n".join([*explain.key_lines(options.keys()), "", _FILTERS]))
    words = parser.parse_args().overrides
    display.show_logs()
    with errors_as_messages():
        given = dict(map(_key_and_value, words))
        own = {key: it for key, it in given.items() if key.split(".")[0] in options.model_fields}
        filters = {key: it for key, it in given.items() if key not in own}
        work(options.parse(assign({}, own)), filters)


def _key_and_value(word: str) -> tuple[str, Any]:
    override = parse(word)
    if not override.is_sweep_override():
        return override.key_or_group, override.value()
    if not (override.is_choice_sweep() or override.is_range_sweep()):
        raise InputError(f"List the values of {override.key_or_group}, as in a,b,c.")
    texts = override.sweep_string_iterator()
    return override.key_or_group, tuple(parse(f"key={text}").value() for text in texts)
