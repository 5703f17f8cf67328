"""Reads COCO JSON."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import NO_BOX, Shape, Warnings, compute_extent
from dg_common import name_errors

from .shapes import Annotation, enclose_rotated_box, order_corners, parse_number


def is_coco(content: object) -> bool:
    return isinstance(content, dict) and isinstance(content.get("images"), list)


def normalise_id(value: object) -> str:
    """The ids 1, 1.0 and "1" are the same."""
    return str(value).strip().removesuffix(".0")


def parse_bbox(bbox: object) -> list[float]:
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"bbox is {bbox!r}; write it as a list of four numbers, [x, y, width, height]")
    values = [parse_number(value, "a value of bbox") for value in bbox]
    if not math.isfinite(sum(values)):
        raise ValueError(f"the box {bbox} is not finite")
    return values


def read_coco(path: Path, coco: dict[str, Any], warnings: Warnings) -> list[Annotation]:
    """Return an annotation for each image. A file without objects, as of a test set or of captions, gives none."""
    if not coco.get("annotations") or not coco.get("categories"):
        return []
    images = {}
    with name_errors(path):
        classes = {normalise_id(category["id"]): category["name"] for category in coco["categories"]}
        class_list = tuple(str(name).strip() for name in classes.values())
        for image in coco["images"]:
            key = normalise_id(image["id"])
            if key in images:
                raise ValueError(f"two images have the id {key}")
            size = parse_number(image.get("width") or 0, "width"), parse_number(image.get("height") or 0, "height")
            images[key] = Annotation(
                path,
                f"{path}, image {key}",
                (str(image["file_name"]),),
                [],
                size,
                class_list=class_list,
                shares_file=True,
            )

    for row, entry in enumerate(coco["annotations"], 1):
        location = f"{path}, annotation {row}"
        with name_errors(location):
            box = read_box(entry, location, warnings)
            for field, known in [("image_id", images), ("category_id", classes)]:
                if normalise_id(entry[field]) not in known:
                    raise ValueError(f"{field} {entry[field]!r} is not listed in the file")
            name = classes[normalise_id(entry["category_id"])]
            crowd = any(parse_number(entry.get(flag) or 0, flag) for flag in ("iscrowd", "ignore"))
            if crowd and is_cvat_mask(entry):
                warnings["CVAT masks with iscrowd 1, read as objects"].append(location)
                crowd = False
            shape = Shape("" if name is None else str(name), box, crowd, bool(entry.get("difficult")))
            images[normalise_id(entry["image_id"])].shapes.append(shape)
    return list(images.values())


def is_cvat_mask(entry: dict[str, Any]) -> bool:
    """CVAT, which is recognised by its "attributes", sets iscrowd on every mask to mark it as run-length encoded."""
    return isinstance(entry.get("segmentation"), dict) and "attributes" in entry and not entry.get("ignore")


def read_box(entry: dict[str, Any], location: str, warnings: Warnings) -> Sequence[float]:
    x, y, width, height = parse_bbox(entry.get("bbox") or list(NO_BOX))
    outline = entry.get("segmentation")
    if outline and not (width and height):
        if not isinstance(outline, list):
            raise ValueError("it has a mask but no bbox; export it with boxes")
        parts = outline if isinstance(outline[0], list) else [outline]
        values = [parse_number(value, "a value of segmentation") for part in parts for value in part]
        if len(values) >= 6:
            warnings["boxes taken from their polygon"].append(location)
            return compute_extent(list(zip(values[::2], values[1::2], strict=False)))
    box = order_corners([x, y, x + width, y + height], location, warnings)
    attributes = entry.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else 0
    return enclose_rotated_box(box, parse_number(degrees or 0, "rotation"))
