"""evaluate.py score: reads any detector's COCO results, checks their conventions, and scores them."""

import argparse
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import dg_common as dg
import evaluate
from evaluate import CROWD, DIFFICULT, ORDINARY, Boxes, GroundTruth, Matches

from ..data.classes import rename_classes
from ..data.pairing import get_image_key
from ..formats.coco import is_coco, normalise_id, parse_bbox

CONVENTION_SAMPLE_SIZE = 3000  # detections on which other conventions are tried
AS_CENTRES = "the boxes seem to be centre and size; write [x, y, width, height] from the top left corner"
AS_CORNERS = "the boxes seem to be corners, x1 y1 x2 y2; write [x, y, width, height]"

type LookUp = Callable[[Any], int]  # from an id or a name to an index


def score_files(args: argparse.Namespace) -> str:
    truth, detections = read_coco_pair(args.truth, args.detections)
    if args.classes:
        names = rename_classes(truth.classes, args.classes)
        classes = sorted(set(names) - {""})
        truth = GroundTruth(evaluate.relabel_boxes(truth.boxes, names, classes), truth.domains, classes)
        detections = evaluate.relabel_boxes(detections, names, classes)
    if not (truth.boxes.value == ORDINARY).any():
        raise dg.InputError(f"{args.truth}: there is no true box to score against")
    ious = [*evaluate.COCO_IOUS, *evaluate.CURVE_IOUS, args.iou or 0.5]
    matches = Matches(truth, detections, ious, args.max_detections)
    metrics = evaluate.compute_metrics(
        matches, evaluate.CountingRule(args.threshold, {}, evaluate.group_classes(truth))
    )
    text = evaluate.format_metrics(metrics)
    if args.iou:
        precisions = evaluate.compute_average_precisions(matches, args.iou)
        metrics["at_iou"] = {"iou": args.iou, "map": evaluate.compute_mean_ap(precisions), "per_class": precisions}
        row = [args.iou, *map(evaluate.format_percent, [*precisions.values(), metrics["at_iou"]["map"]])]
        text += "\n\n" + dg.format_table([["IoU", *precisions, "mAP"], row])
    return json.dumps(metrics) if args.json else text


def make_id_lookup(field: str, path: Path, values: dict[str, Any]) -> Callable[[Any], Any]:
    @cache
    def look_up(key: object) -> Any:
        if normalise_id(key) not in values:
            listed = ", ".join(list(values)[:8]) + (", ..." if len(values) > 8 else "")
            raise ValueError(f"{field} {key!r} is not listed in {path}, which has {listed}")
        return values[normalise_id(key)]

    return look_up


def make_name_lookup(path: Path, names: list[str]) -> LookUp:
    """Of the images with a file's name, take the one whose path has the longest ending in common with it."""

    def split_path(name: str) -> list[str]:
        return re.split(r"[\\/]", get_image_key(name))[::-1]

    by_name = defaultdict(list)
    for index, name in enumerate(names):
        by_name[split_path(name)[0]].append(index)

    @cache
    def look_up(name: str) -> int:
        parts = split_path(str(name))
        matches = [i for i in by_name[parts[0]] if all(map(str.__eq__, parts, split_path(names[i])))] or by_name[
            parts[0]
        ]
        if len(matches) != 1:
            raise ValueError(f"file_name {name!r} matches {len(matches)} images in {path}")
        return matches[0]

    return look_up


def get_id_order(entry: dg.Json) -> tuple[int, str]:
    key = normalise_id(entry["id"])
    return (int(key), "") if key.isdecimal() else (sys.maxsize, key)


def read_coco_pair(truth_path: Path, results_path: Path) -> tuple[GroundTruth, Boxes]:
    """Images and classes are joined by name where both files name them, and otherwise by id."""
    coco, results = dg.read_json(truth_path), dg.read_json(results_path)
    if not is_coco(coco):
        cause = "give the ground truth first, then the detections" if is_coco(results) else "it has no list of images"
        raise dg.InputError(f"{truth_path} is not a COCO ground truth: {cause}")
    header = results if isinstance(results, dict) else {"annotations": results}
    rows = header.get("annotations")
    if not isinstance(rows, list):
        raise dg.InputError(f"{results_path}: expected a list of detections with image_id, category_id, bbox and score")
    with dg.name_errors(truth_path):
        images = sorted(coco["images"], key=get_id_order)  # as pycocotools breaks ties
        indices = {normalise_id(image["id"]): index for index, image in enumerate(images)}
        if len(indices) < len(images):
            raise ValueError("two images have the same id")
        names = {
            normalise_id(entry["id"]): str(entry["name"]) for entry in sorted(coco["categories"], key=get_id_order)
        }
        classes = list(dict.fromkeys(names.values()))
    image_by_id = make_id_lookup("image_id", truth_path, indices)
    label_by_id = make_id_lookup("category_id", truth_path, {key: classes.index(name) for key, name in names.items()})
    boxes = read_rows(
        truth_path, coco.get("annotations") or [], ("image_id", image_by_id), ("category_id", label_by_id), False
    )
    truth = GroundTruth(boxes, [str(image.get("domain", "all")) for image in images], classes)

    image_field, label_field = ("image_id", image_by_id), ("category_id", label_by_id)
    with dg.name_errors(results_path):
        if all("file_name" in image for image in images):
            image_by_name = make_name_lookup(truth_path, [str(image["file_name"]) for image in images])
            if header.get("images") and all("file_name" in image for image in header["images"]):
                file_names = {normalise_id(image["id"]): image["file_name"] for image in header["images"]}
                file_name_by_id = make_id_lookup("image_id", results_path, file_names)
                image_field = "image_id", lambda key: image_by_name(file_name_by_id(key))
            elif rows and "file_name" in rows[0]:
                image_field = "file_name", image_by_name
        key_field = "category_id" if header.get("categories") else "category_name"
        categories = {normalise_id(entry["id"]): str(entry["name"]) for entry in header.get("categories") or []}
        if not categories and rows and "category_name" in rows[0]:
            categories = {normalise_id(row["category_name"]): str(row["category_name"]) for row in rows}
        if categories:
            labels = dg.match_class_names(list(categories.values()), classes)
            if set(labels) == {None}:
                raise ValueError(f"its classes {list(categories.values())} share no name with the true {classes}")
            by_key = {key: -1 if label is None else label for key, label in zip(categories, labels, strict=True)}
            label_field = key_field, make_id_lookup(key_field, results_path, by_key)
    detections = read_rows(results_path, rows, image_field, label_field, True)
    detections = detections.select(detections.label >= 0)  # a class that the ground truth lacks is not scored
    if len(detections.image) and len(boxes.image):
        check_conventions(truth, detections, results_path, labels_by_name=bool(categories))
    return truth, detections


def read_rows(
    path: Path, rows: list[Any], image_field: tuple[str, LookUp], label_field: tuple[str, LookUp], scored: bool
) -> Boxes:
    (image_key, look_up_image), (label_key, look_up_label) = image_field, label_field
    values: list[float] = []
    for number, row in enumerate(rows, 1):
        try:
            x, y, w, h = row["bbox"]
            value = row["score"] if scored else get_kind(row)
            if not (math.isfinite(x + y + w + h + value) and w >= 0 and h >= 0):
                raise ValueError
            values += (look_up_image(row[image_key]), look_up_label(row[label_key]), x, y, w, h, value)
        except (KeyError, TypeError, ValueError):
            with dg.name_errors(f"{path}, entry {number}"):  # checking every entry this closely would double the time
                check_row(row, scored)
                raise
    table = np.array(values, dtype=np.float64).reshape(-1, 7)
    return Boxes(table[:, 0].astype(int), table[:, 1].astype(int), table[:, 2:6], table[:, 6])


def get_kind(row: dg.Json) -> int:
    if row.get("difficult"):
        return DIFFICULT
    return ORDINARY if {row.get("iscrowd"), row.get("ignore")} <= {None, 0, "0"} else CROWD


def check_row(row: object, scored: bool) -> None:
    """Raise a ValueError with the field and the value that are wrong."""
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with image_id, category_id and bbox, got {row!r}")
    if min(parse_bbox(row["bbox"])[2:]) < 0:
        raise ValueError(f"bbox {row['bbox']} has a negative size; write [x, y, width, height]")
    fields = [("a value of bbox", value) for value in row["bbox"]] + ([("score", row["score"])] if scored else [])
    for field, value in fields:
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f"{field} is {value!r}; write a finite number, without quotes")


def check_conventions(truth: GroundTruth, detections: Boxes, path: Path, labels_by_name: bool) -> None:
    """Refuse detections that fit the truth far better when they are read in another convention."""
    if detections.value.max() > 1 + 1e-6 or detections.value.min() < 0:
        span = f"{detections.value.min():g} to {detections.value.max():g}"
        raise dg.InputError(f"{path}: the scores range from {span}, as if in per cent or logits; give them from 0 to 1")
    if detections.xywh.max() <= 1.5 < truth.boxes.xywh.max():
        example = detections.xywh[0].tolist()
        raise dg.InputError(f"{path}: the boxes are fractions of the image, such as {example}; give pixels")
    best = detections.select(np.argsort(-detections.value, kind="stable")[:CONVENTION_SAMPLE_SIZE])
    corner, size = best.xywh[:, :2], best.xywh[:, 2:]
    alternatives = {AS_CENTRES: best._replace(xywh=np.hstack([corner - size / 2, size]))}
    if (size >= corner).all():
        alternatives[AS_CORNERS] = best._replace(xywh=np.hstack([corner, size - corner]))
    if best.label.max() < len(truth.classes) - 1 and not labels_by_name:
        alternatives["the categories seem to be counted from 0; add 1 to each"] = best._replace(label=best.label + 1)
    if best.label.min() > 0 and not labels_by_name:
        alternatives["the categories seem to be one too high; subtract 1 from each"] = best._replace(
            label=best.label - 1
        )

    def count_hits(boxes: Boxes) -> int:
        return int(Matches(truth, boxes, [0.5, 0.75]).is_hit.sum())

    hit_count, max_count = count_hits(best), 2 * min(len(best.image), len(truth.boxes.image))
    for cause, boxes in alternatives.items() if hit_count < max_count / 2 else []:
        if count_hits(boxes) > max(2 * hit_count, max_count / 4):
            raise dg.InputError(f"{path}: {cause}")
