"""Tells which files hold labels, and in which format."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from datasets import Warnings
from dg_common import read_json

from . import coco, csv_boxes, labelme, voc, yolo
from .shapes import Annotation

TABLE_SUFFIXES = (".csv", ".tsv")
LABEL_SUFFIXES = (".json", ".xml", *TABLE_SUFFIXES, ".txt")


def read_labels(path: Path, warnings: Warnings) -> list[Annotation]:
    """Return the annotations of a JSON, XML or CSV file. A file of another kind has none."""
    suffix = path.suffix.lower()
    content = read_json(path) if suffix == ".json" else {}
    if coco.is_coco(content):
        return coco.read_coco(path, content, warnings)
    if labelme.is_labelme(content):
        return [labelme.read_labelme(path, content)]
    if suffix == ".xml" and (annotation := voc.read_voc(path, warnings)):
        return [annotation]
    if suffix in TABLE_SUFFIXES and (table := csv_boxes.read_table(path)):
        return csv_boxes.read_csv(path, table, warnings)
    return []


def find_yolo_files(files: list[Path], has_image: Callable[[Path], bool]) -> dict[Path, list[Path]]:
    """Return, by directory, the text files that are named as an image, and those with rows of boxes but no image."""
    texts = [path for path in files if path.suffix.lower() == ".txt" and "ImageSets" not in path.parts]
    texts = [path for path in texts if not yolo.is_class_list(path)]
    with_image = set(filter(has_image, texts))
    directories = {path.parent for path in with_image}
    groups = defaultdict(list)
    for path in texts:
        if path in with_image or (yolo.has_label_rows(path) and (path.parent in directories or path.stat().st_size)):
            groups[path.parent].append(path)
    return groups
