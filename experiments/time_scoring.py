"""For benchmark.py: the speed of scoring, against pycocotools."""

import contextlib
import csv
import importlib
import io
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

import evaluate
from dg_common import read_text
from dg_support.reports.scoring import read_coco_pair


def write_workload(table: Path, copies: int, directory: Path) -> tuple[Path, Path]:
    """Write GWHD's true boxes, and 100 detections an image: most of the heads, slightly off, and the rest anywhere."""
    rng = np.random.default_rng(0)
    images: list[Any] = []
    truth: list[Any] = []
    detections: list[Any] = []
    for image, row in enumerate(list(csv.DictReader(io.StringIO(read_text(table)))) * copies, 1):
        boxes = np.array(row["BoxesString"].replace("no_box", "").replace(";", " ").split(), float).reshape(-1, 4)
        boxes[:, 2:] -= boxes[:, :2]
        near = boxes[rng.random(len(boxes)) < 0.9][:100]
        near = abs(near + rng.normal(0, 0.08, near.shape) * np.tile(near[:, 2:], 2))
        predicted = np.vstack([near, rng.uniform([0, 0, 30, 30], [950, 950, 120, 120], (100 - len(near), 4))]).round(2)
        scores = (rng.random(100) * np.where(np.arange(100) < len(near), 1, 0.5)).round(4)
        images.append({"id": image, "domain": row["domain"]})
        common = {"image_id": image, "category_id": 1}
        truth += [common | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0} for box in boxes.tolist()]
        detections += [
            common | {"bbox": box, "score": s} for box, s in zip(predicted.tolist(), scores.tolist(), strict=True)
        ]
    truth = [entry | {"id": number} for number, entry in enumerate(truth, 1)]
    coco = {"info": {}, "images": images, "annotations": truth, "categories": [{"id": 1, "name": "wheat_head"}]}
    (directory / "truth.json").write_text(json.dumps(coco))
    (directory / "detections.json").write_text(json.dumps(detections))
    return directory / "truth.json", directory / "detections.json"


def score_ours(paths: tuple[Path, Path]) -> tuple[float, float, float]:
    """Return the seconds of reading and of scoring, and the mAP."""
    start = time.perf_counter()
    truth, detections = read_coco_pair(*paths)
    read = time.perf_counter()
    result = evaluate.compute_metrics(evaluate.Matches(truth, detections), evaluate.CountingRule())
    return read - start, time.perf_counter() - read, result["map50_95"] or 0


def score_other(coco: Any, evaluator_class: Any, paths: tuple[Path, Path]) -> tuple[float, float, float]:
    """With only the area range and the limit that we compute."""
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        truth = coco(str(paths[0]))
        evaluator = evaluator_class(truth, truth.loadRes(str(paths[1])), "bbox")
        evaluator.params.areaRng, evaluator.params.maxDets = evaluator.params.areaRng[:1], [100]
        read = time.perf_counter()
        evaluator.evaluate()
        evaluator.accumulate()
    return read - start, time.perf_counter() - read, evaluator.eval["precision"][..., 0, -1].mean()


def time_evaluators(table: Path, directory: Path) -> list[dict[str, str]]:
    paths = write_workload(table, 1, directory)
    coco = importlib.import_module("pycocotools.coco").COCO
    evaluator_class = importlib.import_module("pycocotools.cocoeval").COCOeval
    results = {"pycocotools": score_other(coco, evaluator_class, paths)}
    with contextlib.suppress(ImportError):
        faster = importlib.import_module("faster_coco_eval")
        results["faster-coco-eval"] = score_other(faster.COCO, faster.COCOeval_faster, paths)
    results["ours"] = score_ours(paths)
    results["ours, ten times the images"] = score_ours(write_workload(table, 10, directory))
    return [
        {"evaluator": name, "reading, s": f"{read:.2f}", "scoring, s": f"{scored:.2f}", "mAP50:95": f"{value:.9f}"}
        for name, (read, scored, value) in results.items()
    ]
