"""Reading and writing Hydra's key=value grammar."""

import functools
import re
import shlex
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from common.errors import InputError
from common.files import escaped, plain

_NEEDS_NO_QUOTES = re.compile(
    r"0|[1-9]\d*|(?!(true|false|null|nan|inf)$)[a-z_/.][\w/.:-]*", re.ASCII | re.IGNORECASE
)


@functools.cache
def parse(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(
                f"'{text}' is not a setting. Write key=value, with no spaces around =."
            ) from None
        is_list = value.startswith("[") and value.endswith("]")
        meant = [item.strip() for item in value[1:-1].split(",")] if is_list else value
        quoted = shlex.quote(f"{key}={literal(meant)}")
        raise InputError(f"Hydra cannot read {text} as it is. Quote it: {quoted}") from None


def as_overrides(values: Mapping[str, Any]) -> str:
    """Dotted keys and their values, as a shell would need them typed."""
    items = escaped(plain(values)).items()
    return shlex.join(f"{key.removesuffix('.name')}={literal(value)}" for key, value in items)


def literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{literal(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", value)  # only backslashes before a quote escape
    return '"' + doubled.replace('"', '\\"') + '"'
