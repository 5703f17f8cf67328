"""Reads boxes from a CSV file with a row per image, as GWHD's, or a row per box."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from datasets import NO_BOX, Shape, Warnings
from dg_common import InputError, name_errors, read_text

from .shapes import SPLIT_VALUE, Annotation, parse_number

# The names of each column, in lower case and without spaces or punctuation, in order of preference
COLUMNS = {
    "image": ["imagename", "filename", "image", "imageid", "file", "imagepath", "filepath", "path", "img"],
    "class": [
        *("labels", "labelsstring", "label", "class", "classes", "classname", "labelname", "category", "categoryname"),
        *("species", "classid", "labelid", "categoryid", "classindex", "cls"),
    ],
    "domain": ["domain", "site", "source"],
    "split": ["split", "set", "subset", "partition", "phase"],
    "crowd": ["iscrowd", "isgroupof", "ignore"],
    "width": ["imagewidth", "imgwidth", "width"],
    "height": ["imageheight", "imgheight", "height"],
}
# The columns that can hold the boxes, and the meaning of their four numbers
GEOMETRIES = {
    ("boxesstring",): "corners",
    ("xmin", "ymin", "xmax", "ymax"): "corners",
    ("x1", "y1", "x2", "y2"): "corners",
    ("left", "top", "right", "bottom"): "corners",
    ("bbox",): "corner and size",
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"): "corner and size",
    ("x", "y", "w", "h"): "corner and size",
    ("x", "y", "width", "height"): "corner and size",
    ("xmin", "ymin", "width", "height"): "corner and size",
    ("left", "top", "width", "height"): "corner and size",
    ("xcenter", "ycenter", "width", "height"): "centre and size",
    ("cx", "cy", "w", "h"): "centre and size",
}
HEADER_ADVICE = "its header must be like filename,class,xmin,ymin,xmax,ymax or image_name,BoxesString,domain"


class Table(NamedTuple):
    geometry: tuple[str, ...]  # a key of GEOMETRIES
    header: list[str]
    rows: dict[str, dict[str, str]]  # location -> column -> cell
    has_decimal_comma: bool


def read_table(path: Path) -> Table | None:
    """Find the header, with any separator and below any title. Return None for a table of something else."""
    csv.field_size_limit(2**31 - 1)
    text = read_text(path)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        lines = ((reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip())
        for header_line, cells in lines:
            header = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            geometry = next((columns for columns in GEOMETRIES if set(columns) <= set(header)), None)
            if geometry and set(header) & set(COLUMNS["image"]):
                rows = {}
                for line, row in lines:
                    if any(header[len(row) :]) or any(row[len(header) :]):
                        raise InputError(f"{path}, line {line}: {len(row)} cells under a header of {len(header)}")
                    if row != cells:  # tables that were appended repeat their header
                        rows[f"{path}, line {line}"] = dict(zip(header, row, strict=False))
                return Table(geometry, header, rows, has_decimal_comma=separator != ",")
            if header_line > 10:
                break
    return None


def choose_columns(path: Path, table: Table, warnings: Warnings) -> dict[str, str]:
    """Return the column that has each role. A name that has several meanings is checked against its values."""
    free = set(table.header) - set(table.geometry) - {""}
    rows = list(table.rows.values())
    image_column = next(name for name in COLUMNS["image"] if name in free)

    def is_per_image(name: str) -> bool:
        return len({(row[image_column], row[name]) for row in rows}) == len({row[image_column] for row in rows})

    excluded = set()
    if "source" in free and (free & {"confidence", "score"} or not is_per_image("source")):
        excluded.add("source")  # it says how a box was made
    if table.geometry != ("boxesstring",) and {"width", "height"} <= free:
        with name_errors(path):
            boxes = [(parse_box(row, table, location), row["width"]) for location, row in table.rows.items()]
        if all(abs(box[2] - box[0] - parse_cell(width, "width", table)) <= 1 for box, width in boxes if box and width):
            excluded |= {"width", "height"}  # they are the box's
    columns = {role: next((name for name in names if name in free - excluded), "") for role, names in COLUMNS.items()}
    split_columns = [name for name in sorted(free) if all(SPLIT_VALUE.fullmatch(row[name]) for row in rows)]
    if columns["split"] and not any(SPLIT_VALUE.fullmatch(row[columns["split"]]) for row in rows):
        columns["split"] = ""
    columns["split"] = columns["split"] or next((name for name in split_columns if name != columns["class"]), "")
    if columns["domain"] == columns["split"]:
        columns["domain"] = ""

    used = {*table.geometry, *columns.values()} - {""}
    if repeated := [name for name in used if table.header.count(name) > 1]:
        raise InputError(f"{path}: there are two columns called {min(repeated)}")
    unused = sorted(free - used)
    if unused:
        warnings["columns not used"] += [f"{path}: {name}" for name in unused]
    word_columns = [name for name in unused if len({row[name] for row in rows if row[name][:1].isalpha()}) > 1]
    if not columns["class"] and (candidates := [name for name in word_columns if name not in excluded]):
        raise InputError(
            f"{path}: no column is called class, but {' or '.join(candidates)} could hold the classes. "
            "Rename it to class or, if all objects are of one kind, add a class column that names it"
        )
    return {role: name for role, name in columns.items() if name}


def read_csv(path: Path, table: Table, warnings: Warnings) -> list[Annotation]:
    if not table.rows:
        raise InputError(f"{path}: there is no row under the header")
    columns = choose_columns(path, table, warnings)
    annotations: dict[object, Annotation] = {}
    for location, row in table.rows.items():
        with name_errors(location):
            cells = {role: row[name] for role, name in columns.items()}
            if "" in (cells["image"], cells.get("domain"), row.get("boxesstring")):
                raise ValueError("a cell is empty (for an image without objects, write no_box)")
            if "split" in cells and not SPLIT_VALUE.fullmatch(cells["split"]):
                raise ValueError(f"{columns['split']}: expected train, val or test, got {cells['split']!r}")
            size = (
                parse_cell(cells.get("width") or "0", "width", table),
                parse_cell(cells.get("height") or "0", "height", table),
            )
            annotation = Annotation(path, location, (cells["image"],), [], size, shares_file=True)
            annotation.domain, annotation.split = cells.get("domain", ""), cells.get("split", "")
            if table.geometry == ("boxesstring",):
                annotation.shapes = parse_boxes_string(row["boxesstring"], cells.get("class"))
                annotations[location] = annotation
                continue
            annotation = annotations.setdefault((cells["image"], annotation.domain.casefold()), annotation)
            if annotation.split.lower() != cells.get("split", "").lower():
                raise ValueError(f"the split is {cells['split']}, but {annotation.split} in {annotation.location}")
            box = parse_box(row, table, location)
            if box or cells.get("class"):
                crowd = cells.get("crowd", "").lower() in ("1", "true", "yes")
                annotation.shapes.append(Shape(cells.get("class", "object"), box or NO_BOX, crowd))
    return list(annotations.values())


def parse_cell(text: str, field: str, table: Table) -> float:
    if table.has_decimal_comma and re.fullmatch(r"-?\d*,\d+", text):
        if re.fullmatch(r"[1-9],\d{3}", text):
            raise ValueError(f"{field} is {text!r}, whose comma could mark decimals or thousands; write it without")
        text = text.replace(",", ".")
    return parse_number(text, field)


def parse_boxes_string(boxes_cell: str, names_cell: str | None) -> list[Shape]:
    if boxes_cell.lower() == "no_box":
        return []
    boxes = [[parse_number(word, "a coordinate") for word in text.split()] for text in boxes_cell.strip(";").split(";")]
    if any(len(box) != 4 for box in boxes):
        raise ValueError("each box needs four numbers, x1 y1 x2 y2, and boxes are joined by ';'")
    names = ["object"] * len(boxes) if names_cell is None else names_cell.strip(";").split(";")
    if len(names) != len(boxes):
        raise ValueError(f"{len(boxes)} boxes but {len(names)} labels")
    return list(map(Shape, names, boxes))


def parse_box(row: dict[str, str], table: Table, location: str) -> list[float] | None:
    """Return x1 y1 x2 y2, or None if the cells are empty."""
    cells = [row[name] for name in table.geometry]
    if table.geometry == ("bbox",):
        cells = re.findall(r"[^\s,;()\[\]]+", cells[0])
    if not any(cells):
        return None
    with name_errors(location):
        if len(cells) != 4:
            raise ValueError(f"bbox has {len(cells)} values; it needs four, [x, y, width, height]")
        a, b, c, d = (parse_cell(cell, "a coordinate", table) for cell in cells)
    if GEOMETRIES[table.geometry] == "corners":
        return [a, b, c, d]
    if GEOMETRIES[table.geometry] == "centre and size":
        a, b = a - c / 2, b - d / 2
    return [a, b, a + c, b + d]
