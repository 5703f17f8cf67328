"""Reads YOLO text files, and the lists of class names that go with them."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datasets import HIDDEN_NAME, Shape, Warnings, compute_extent
from dg_common import InputError, fold_case, name_errors, read_text

from ..extras import import_extra
from .shapes import READABLE_FORMATS, Annotation, parse_number

UNNAMED = "\0unnamed"  # the class of a row that has no list of names; only another format can then supply it
Row = tuple[str, list[float]]  # the location, and the numbers after the class


class ClassList(NamedTuple):
    names: dict[int, str]
    task: str = ""  # "pose" or "segment", where a YAML file says so


def read_data_yaml(path: Path) -> dict[str, Any]:
    """Read Ultralytics' description of a data set. Any other YAML file gives an empty one."""
    if not re.search(rb"(?:^|[\r\n])\W*(names\W*:|train *: *[\w./~\[])", path.read_bytes()):
        return {}
    yaml = import_extra("yaml", f"reading {path}", "pyyaml")
    try:
        content = yaml.load(read_text(path), yaml.BaseLoader)  # all text: a class called "no" is not False
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {error}") from error
    return content if isinstance(content, dict) else {}


def is_class_list(path: Path) -> bool:
    return path.name.lower() in ("classes.txt", "_classes.txt") or path.suffix in (".names", ".labels")


def read_classes(path: Path) -> ClassList | None:
    if is_class_list(path):  # a blank line keeps its number
        return ClassList(
            {index: line.strip() for index, line in enumerate(read_text(path).splitlines()) if line.strip()}
        )
    if path.suffix not in (".yaml", ".yml") or not (config := read_data_yaml(path)).get("names"):
        return None
    with name_errors(f"{path}, names"):
        listed = config["names"]
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        names = {int(parse_number(index, "a class's number")): name.strip() for index, name in pairs}
    return ClassList(names, "pose" if "kpt_shape" in config else config.get("task", ""))


def find_classes(directory: Path, domain: Path, root: Path, yaml_path: Path | None = None) -> ClassList:
    """Return a directory's class names. The lists in its domain must agree; without one, the nearest is used."""
    lists = {yaml_path: classes} if yaml_path and (classes := read_classes(yaml_path)) else {}
    for parent in [directory, *directory.parents]:
        if not parent.is_relative_to(root) or (lists and not parent.is_relative_to(domain)):
            break
        for path in sorted(parent.iterdir()):
            if not HIDDEN_NAME.fullmatch(path.name) and (classes := read_classes(path)):
                lists[path] = classes
    if not lists:
        return ClassList({})
    first, *others = lists
    if not lists[first].names:
        raise InputError(f"{first} names no class")
    for other in others:
        if [*map(fold_case, lists[other].names.values())] != [*map(fold_case, lists[first].names.values())]:
            raise InputError(f"{first} disagrees with {other} about the classes; delete the one that is out of date")
    return ClassList(lists[first].names, max(classes.task for classes in lists.values()))


def has_label_rows(path: Path) -> bool:
    """Whether a text file is empty or begins with a number and has more on the line, unlike a list of images."""
    words = path.read_bytes()[:200].removeprefix(b"\xef\xbb\xbf").strip().split(b"\n")[0].split()
    return not words or (len(words) >= 5 and words[0].replace(b".", b"").isdigit())


def read_yolo(paths: list[Path], classes: ClassList, warnings: Warnings) -> list[Annotation]:
    """Read the files of one directory together, because a long row alone does not show what it holds."""
    names = defaultdict(list)
    rows: list[Row] = []
    row_paths = []
    for path in paths:
        for line, text in enumerate(read_text(path).splitlines(), 1):
            if text.strip() and not text.startswith("#"):
                location = f"{path}, line {line}"
                with name_errors(location):
                    if text.lstrip()[0].isalpha():
                        raise ValueError(f"a YOLO row begins with the number of its class. {READABLE_FORMATS}")
                    index, *values = (parse_number(word, "a value") for word in text.split())
                    names[path].append(get_class_name(index, classes))
                rows.append((location, values))
                row_paths.append(path)

    check_not_angles([(path, row) for path, row in zip(row_paths, rows, strict=True) if len(row[1]) == 5])
    extras = has_extra_values([row for row in rows if len(row[1]) > 5], classes.task)
    boxes = defaultdict(list)
    for path, (location, values) in zip(row_paths, rows, strict=True):
        if len(values) == 5 or (extras and len(values) > 5):
            values = values[:4]
            if classes.task != "pose":
                warnings["rows whose score or track number was ignored"].append(location)
        with name_errors(location):
            boxes[path].append(parse_box(values))
    class_list = tuple(classes.names.values())
    return [
        Annotation(
            path,
            str(path),
            (path.stem,),
            list(map(Shape, names[path], boxes[path])),
            fractions=True,
            class_list=class_list,
        )
        for path in paths
    ]


def get_class_name(index: float, classes: ClassList) -> str:
    if not classes.names:
        return UNNAMED
    if index not in classes.names:
        known = ", ".join(map(str, classes.names))
        raise ValueError(f"class {index:g} has no name; the named ones are {known} (a blank line counts as a class)")
    return classes.names[int(index)]


def parse_box(values: list[float]) -> list[float]:
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"expected a class, then 4 numbers or a polygon's x y pairs; found {len(values)}. "
            "If they are key points, put kpt_shape in data.yaml"
        )
    if not math.isfinite(sum(values)):
        raise ValueError("a coordinate is not finite")
    if max(map(abs, values)) > 1.5:
        raise ValueError("coordinates must be fractions of the image size, from 0 to 1, not pixels")
    if len(values) > 4:
        return list(compute_extent(np.reshape(values, (-1, 2))))
    x, y, width, height = values
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def check_not_angles(rows: list[tuple[Path, Row]]) -> None:
    """A number after a box may be a score, from 0 to 1, or a track number. Anything else could be an angle."""
    extras = [values[4] for _, (_, values) in rows]
    scores = all(0 <= extra <= 1 for extra in extras)
    # Trackers count from 1, and give a number once in each image.
    tracks = all(extra % 1 == 0 and 1 <= extra <= 2 * len(rows) for extra in extras)
    tracks &= len({(path, values[4]) for path, (_, values) in rows}) == len(rows)
    if not scores and not tracks:
        raise InputError(
            f"{rows[0][1][0]}: the number after the box, from {min(extras):g} to {max(extras):g}, could be an angle. "
            "Export rotated boxes as their four corners; if it is a score or a track number, remove it"
        )


def has_extra_values(rows: list[Row], task: str) -> bool:
    """Whether these rows of six or more numbers are boxes with something after them, and not polygons."""
    if task or not rows:
        return task == "pose"
    if len({len(values) for _, values in rows}) > 1:
        return False
    table = np.array([values for _, values in rows])
    centres, sizes = table[:, None, :2], table[:, None, 2:4]
    if not ((centres - sizes / 2 > -0.05) & (centres + sizes / 2 < 1.05)).all():  # the first four are no box
        return False
    if table.shape[1] == 6 and (table[:, 4:] % 1 == 0).all(0).any():  # a score and a track number
        return True
    if table.shape[1] == 8 and np.allclose(table[:, :2] + table[:, 4:6], table[:, 2:4] + table[:, 6:], atol=0.01):
        return False  # the corners of oriented boxes
    for step in (2, 3):  # key points, without and with their visibility
        if (table.shape[1] - 4) % step == 0:
            points = table[:, 4:].reshape(len(table), -1, step)
            inside = (abs(points[..., :2] - centres) <= 0.55 * sizes).all(-1) | (points[..., :2] == 0).all(-1)
            if inside.mean() > 0.9:
                raise InputError(
                    f"{rows[0][0]}: these rows could be polygons, or boxes with key points. "
                    'Say which in data.yaml, with "task: segment" or with "kpt_shape"'
                )
    return False
