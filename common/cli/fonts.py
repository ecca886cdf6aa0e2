"""Fonts for names in scripts that matplotlib's own font lacks."""

import contextlib
import functools
import logging

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

log = logging.getLogger("fldl")


def cover_text_in(figure: Figure) -> Figure:
    """Gives each text that needs them further fonts of this machine to fall back on."""
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            letters = frozenset(filter(str.isprintable, text.get_text()))
            families = [_family_with(it) for it in sorted(letters) if ord(it) not in _usual()]
            text.set_fontfamily(
                list(dict.fromkeys([*text.get_fontfamily(), *filter(None, families)]))
            )
    return figure


@functools.cache
def _usual() -> frozenset[int]:
    return _letters_in(font_manager.findfont(font_manager.FontProperties()))


@functools.cache
def _family_with(letter: str) -> str | None:
    for path in _installed():
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):  # not a usable font
            if ord(letter) in _letters_in(path):
                _register(path)
                return font_manager.get_font(path).family_name
    _warn_of_boxes()
    return None


@functools.cache
def _installed() -> list[str]:
    """Plain sans-serif ones first. matplotlib's own list misses those installed since its start."""
    paths = font_manager.findSystemFonts()
    return sorted(paths, key=lambda it: ("sans" not in it.lower(), "regular" not in it.lower(), it))


@functools.cache
def _letters_in(path: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(path).get_charmap())


@functools.cache
def _register(path: str) -> None:
    font_manager.fontManager.addfont(path)


@functools.cache
def _warn_of_boxes() -> None:
    log.warning(
        "No font on this machine has all the letters of a name, so a picture shows boxes. "
        "Install one, such as Noto Sans CJK for Chinese, and draw it again."
    )
