"""Pages, LaTeX and CSV in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2

from dg_common import CONTROL_CHARACTERS

type Table = list[list[str]]  # the first row is the header
FORMULA = re.compile(r"(?![+-]\d+\.\d+$)[=+\-@\t\r]")  # a signed number is harmless
LATEX_ESCAPES = {ord(sign): rf"{{\char{ord(sign)}}}" for sign in "\\^~["} | {ord("±"): r"$\pm$"}
LATEX_ESCAPES |= {ord(sign): f"\\{sign}" for sign in "&%$#_{}"} | {ord(sign): f"${sign}$" for sign in "<>|*"}


def render_page(template: str, **values: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(values)


def format_latex(rows: Sequence[Sequence[str]]) -> str:
    lines = [" & ".join(CONTROL_CHARACTERS.sub(" ", x).translate(LATEX_ESCAPES) for x in row) + r" \\" for row in rows]
    columns = "l" + "r" * (len(rows[0]) - 1)
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", lines[0], r"\hline", *lines[1:], r"\end{tabular}"])


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """A spreadsheet must not take a file or class name for a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([f"'{x}" if isinstance(x, str) and FORMULA.match(x) else x for x in row] for row in rows)
    return text.getvalue()
