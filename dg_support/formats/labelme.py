"""Reads LabelMe JSON."""

import math
from pathlib import Path
from typing import Any

from datasets import NO_BOX, Shape, compute_extent
from dg_common import name_errors

from .shapes import Annotation, parse_number


def is_labelme(content: object) -> bool:
    return isinstance(content, dict) and "shapes" in content


def read_labelme(path: Path, content: dict[str, Any]) -> Annotation:
    """Return each shape's extent. Shapes with one label and group are the parts of one object."""
    parts: dict[tuple[str, object], list[list[float]]] = {}
    boxless = []
    for row, shape in enumerate(content["shapes"] or [], 1):
        location = f"{path}, shape {row}"
        with name_errors(location):
            kind = shape.get("shape_type") or "polygon"
            if kind in ("point", "points", "line", "linestrip"):
                boxless.append(Shape(str(shape["label"]), NO_BOX))
                continue
            points = [[parse_number(point[0], "x"), parse_number(point[1], "y")] for point in shape["points"]]
            if not points:
                raise ValueError("it has no points")
            if kind == "circle":
                radius = math.dist(points[0], points[1])
                x, y = points[0]
                points = [[x - radius, y - radius], [x + radius, y + radius]]
            group = shape.get("group_id")
            parts.setdefault((str(shape["label"] or ""), location if group is None else group), []).extend(points)
    shapes = [Shape(label, compute_extent(points)) for (label, _), points in parts.items()] + boxless
    with name_errors(path):
        width, height = (parse_number(content.get(side) or 0, side) for side in ("imageWidth", "imageHeight"))
    return Annotation(path, str(path), (path.stem, str(content.get("imagePath") or path.stem)), shapes, (width, height))
