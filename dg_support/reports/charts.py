"""Lays out the charts that templates/macros.html draws as SVG."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#999933"]
SPECIAL_COLOURS = {"chance": "#888", "exact": "#888", "target": "#000"}
LEFT, BOTTOM, WIDTH, HEIGHT = 45, 195, 285, 184
INTERVAL_COUNT = 4  # on each axis


class Series(NamedTuple):
    name: str
    colour: str
    is_guide: bool  # a dashed line
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    x_name: str
    is_scatter: bool
    ticks: list[tuple[float, str, float, str]]  # the position and the label on each axis
    series: list[Series]


def choose_interval(maximum: float, is_integer: bool) -> float:
    """Return a round interval, of which an axis needs INTERVAL_COUNT to reach `maximum`."""
    minimum = max(maximum / INTERVAL_COUNT, 1 if is_integer else 1e-9)
    power = 10 ** math.floor(math.log10(minimum))
    intervals = [factor * power for factor in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)]
    return next(x for x in intervals if x >= minimum * (1 - 1e-9) and not (is_integer and x % 1))


def build_chart(
    title: str,
    x_name: str,
    lines: Mapping[str, tuple[ArrayLike, ArrayLike]],
    y_max: float = 0,
    is_scatter: bool = False,
) -> Chart:
    """Both axes start at 0. They have integer ticks for steps, epochs and counts."""
    is_count = "exact" in lines
    x_interval = choose_interval(
        max(np.asarray(xs).max() for xs, _ in lines.values()), is_count or x_name in ("step", "epoch")
    )
    y_interval = choose_interval(y_max or max(np.asarray(ys).max() for _, ys in lines.values()) or 1, is_count)
    ticks = [
        (
            LEFT + WIDTH * i / INTERVAL_COUNT,
            f"{x_interval * i:g}",
            BOTTOM - HEIGHT * i / INTERVAL_COUNT,
            f"{y_interval * i:g}",
        )
        for i in range(INTERVAL_COUNT + 1)
    ]
    series = []
    for (name, (xs, ys)), colour in zip(lines.items(), itertools.cycle(COLOURS)):
        x = (LEFT + WIDTH * np.asarray(xs, float) / (INTERVAL_COUNT * x_interval)).round(1).tolist()
        y = (BOTTOM - HEIGHT * np.asarray(ys, float) / (INTERVAL_COUNT * y_interval)).round(1).tolist()
        points = list(dict.fromkeys(zip(x, y, strict=True)))
        series.append(Series(name, SPECIAL_COLOURS.get(name, colour), name in ("chance", "exact"), points))
    return Chart(title, x_name, is_scatter, ticks, series)
