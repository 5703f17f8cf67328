"""What a label file says about an image, whatever its format."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from datasets import Shape, Warnings

READABLE_FORMATS = (
    "We read COCO JSON, Pascal VOC XML, YOLO text, LabelMe JSON and CSV (docs/data.md); export the labels as COCO JSON"
)
SPLIT_VALUE = re.compile(r"(train|val|test)(ing|id|idation)?", re.IGNORECASE)


@dataclass(slots=True)
class Annotation:
    file: Path  # the label file
    location: str  # the file and the position in it, for messages
    names: tuple[str, ...]  # of the image, as the file gives them; the likeliest first
    shapes: list[Shape]
    size: tuple[float, float] = (0, 0)  # the image's, where the file states it
    fractions: bool = False  # the boxes are in fractions of the image, not pixels
    domain: str = ""  # where the file states it
    split: str = ""  # likewise
    class_list: tuple[str, ...] = ()  # the classes that the format declares, with or without boxes
    shares_file: bool = False  # the format describes many images in one file


def parse_number(value: object, field: str) -> float:
    """Return a number, also one written as text, or raise a ValueError with the field and the value."""
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError(f"{field} is {value!r}, which is not a number") from None


def enclose_rotated_box(box: Sequence[float], degrees: float) -> Sequence[float]:
    """Return the upright box around one that is rotated about its centre, as CVAT draws them."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width = (x2 - x1) * cos + (y2 - y1) * sin
    height = (x2 - x1) * sin + (y2 - y1) * cos
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def order_corners(box: Sequence[float], location: str, warnings: Warnings) -> Sequence[float]:
    """Swap the corners of a box that was drawn upwards or leftwards."""
    x1, y1, x2, y2 = box
    if not (x2 < x1 or y2 < y1):
        return box
    warnings["boxes drawn backwards, corrected"].append(location)
    return [min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)]
