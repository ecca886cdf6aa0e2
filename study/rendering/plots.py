"""A plot's numbers as panels to draw."""

import pandas as pd

from study.analysis.curves import Curves
from study.rendering.findings import Panel, Series
from study.rendering.names import Names

_X_SCALES = {"bytes": 1e-6}
_SPAN_FOR_A_LOG_AXIS = 50


def panels_of(curves: Curves, points: pd.DataFrame, names: Names) -> list[Panel]:
    value, x = curves.value, points[curves.x] * _X_SCALES.get(curves.x, 1)
    points = points.assign(
        x=x, **{key: points[key] * value.scale for key in ("mean", "low", "high")}
    )
    is_wide = not curves.over_time and x.min() > 0 and x.max() >= _SPAN_FOR_A_LOG_AXIS * x.min()
    lines: dict[tuple, dict[tuple, list[dict]]] = {}
    for point in points.to_dict("records"):
        panel, line = (tuple(point[key] for key in keys) for keys in (curves.panels, curves.lines))
        lines.setdefault(panel, {}).setdefault(line, []).append(point)

    def series(line: tuple, own: list[dict]) -> Series:
        is_level = pd.isna(own[0]["x"])
        xs = [x.min(), x.max()] if is_level else [point["x"] for point in own]
        own = own * 2 if is_level else own
        mean, low, high = ([point[key] for point in own] for key in ("mean", "low", "high"))
        identity = Names(ambiguous=names.ambiguous).label(curves.lines, line)
        return Series(names.label(curves.lines, line), xs, mean, low, high, is_level, identity)

    return [
        Panel(
            names.label(curves.panels, panel),
            names.key(curves.x),
            value.title,
            [series(*line) for line in own.items()],
            percent=False,
            log_x=bool(is_wide),
        )
        for panel, own in lines.items()
    ]
