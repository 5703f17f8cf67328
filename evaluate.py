"""Running a detector over a split, matching, Eqs. 26 to 31, GWHD's average domain accuracy, and the results table.

python evaluate.py score GT.json PRED.json [--json]  # COCO files from any detector
python evaluate.py compare RUN ... [--html PAGE]     # tables and plots across runs
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

import datasets
import dg_common as dg

COCO_IOUS = np.linspace(0.5, 0.95, 10).tolist()
CURVE_IOUS = [0.1, 0.5, 0.75]  # Fig. 8
RECALLS = np.linspace(0, 1, 101)  # Eq. 30
ORDINARY, CROWD, DIFFICULT = 0, 1, 2  # the kinds of true box


class Boxes(NamedTuple):
    """The true or the detected boxes of many images."""

    image: np.ndarray  # [n]: the image's index
    label: np.ndarray  # [n]: the class's index
    xywh: np.ndarray  # [n, 4], float64
    value: np.ndarray  # [n]: a detection's score, or a true box's kind

    def select(self, index: np.ndarray) -> Boxes:
        return Boxes(*(column[index] for column in self))

    def get_corners(self) -> np.ndarray:
        return np.hstack([self.xywh[:, :2], self.xywh[:, :2] + self.xywh[:, 2:]])


class GroundTruth(NamedTuple):
    boxes: Boxes
    domains: list[str]  # of each image
    classes: list[str]


class CountingRule(NamedTuple):
    """Which detections are reported as objects."""

    threshold: float = 0.5
    class_thresholds: Mapping[str, float] = {}  # of the classes that have their own
    class_groups: Mapping[str, int] = {}  # 0 if absent. Within a group, an object is reported under one class.

    def get_thresholds(self, classes: Sequence[str]) -> list[float]:
        return [self.class_thresholds.get(name, self.threshold) for name in classes]

    def get_groups(self, classes: Sequence[str]) -> list[int]:
        return [self.class_groups.get(name, 0) for name in classes]


# Eqs. 26 to 31


def compute_interpolated_precision(hits: np.ndarray, object_count: int) -> np.ndarray:
    """Eqs. 26 to 29 for one class, at 101 recalls. `hits` marks the true positives among its ranked detections."""
    positives = np.flatnonzero(hits) + 1  # TP + FP at each true positive, where alone precision has a maximum
    true_positives = np.arange(1, len(positives) + 1)
    precision = true_positives / positives  # Eq. 26
    recall = true_positives / object_count  # Eq. 27
    interpolated = np.maximum.accumulate(precision[::-1])[::-1]  # Eq. 29
    return np.append(interpolated, 0)[np.searchsorted(recall, RECALLS)]  # Eq. 28; 0 at a recall that is not reached


def compute_curves(matches: Matches, iou: float, image_mask: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Return the interpolated precision of each class that has a true box in the images, by default in all."""
    truth, column = matches.truth.boxes, matches.ious.index(iou)
    if image_mask is None:
        image_mask = np.ones(len(matches.truth.domains), bool)
    is_counted = image_mask[matches.detections.image] & matches.is_counted[:, column]
    ranking = matches.ranking[is_counted[matches.ranking]]
    labels = matches.detections.label[ranking]
    hits = matches.is_hit[ranking, column]
    object_counts = np.bincount(truth.label[image_mask[truth.image] & (truth.value == ORDINARY)])
    return {
        matches.truth.classes[label]: compute_interpolated_precision(hits[labels == label], int(object_counts[label]))
        for label in np.flatnonzero(object_counts)
    }


def compute_average_precisions(matches: Matches, iou: float, image_mask: np.ndarray | None = None) -> dict[str, float]:
    """Eq. 30."""
    return {name: float(curve.mean()) for name, curve in compute_curves(matches, iou, image_mask).items()}


def compute_mean_ap(average_precisions: dict[str, float]) -> float:
    """Eq. 31."""
    return float(np.mean(list(average_precisions.values())))


def compute_average_domain_accuracy(matches: Matches, domain_masks: Iterable[np.ndarray]) -> float:
    """GWHD's ADA: each image's TP / (TP + FP + FN) at a score of 0.5, averaged in each domain, then over them."""
    object_counts, detection_counts, hit_counts = matches.count_per_image(0.5)
    totals = object_counts + detection_counts - hit_counts
    accuracy = np.where(totals > 0, hit_counts / totals.clip(min=1), 1.0)
    return float(np.mean([accuracy[mask].mean() for mask in domain_masks]))


def compute_class_counts(matches: Matches, image_mask: np.ndarray) -> dg.Json:
    """Eqs. 26 and 27 for each class, over all the detections that were matched."""
    truth, detections = matches.truth.boxes, matches.detections
    counts = {}
    for label, name in enumerate(matches.truth.classes):
        selected = image_mask[detections.image] & (detections.label == label)
        object_count = int((image_mask[truth.image] & (truth.label == label) & (truth.value == ORDINARY)).sum())
        detection_count = int(matches.is_counted[selected, 0].sum())
        hit_count = int(matches.is_hit[selected, 0].sum())
        if object_count or detection_count:
            counts[name] = {
                "objects": object_count,
                "detections": detection_count,
                "precision": hit_count / detection_count if detection_count else None,
                "recall": hit_count / object_count if object_count else None,
            }
    return counts


def compute_metrics(matches: Matches, rule: CountingRule) -> dg.Json:
    """Return the contents of metrics.json, which docs/evaluation.md defines."""
    per_class = compute_average_precisions(matches, 0.5)
    names, domain_indices = np.unique(matches.truth.domains, return_inverse=True)
    masks = {str(name): domain_indices == index for index, name in enumerate(names)}
    per_domain_class = {domain: compute_average_precisions(matches, 0.5, mask) for domain, mask in masks.items()}
    per_domain = {domain: compute_mean_ap(precisions) for domain, precisions in per_domain_class.items() if precisions}
    ious = {*COCO_IOUS, *CURVE_IOUS} if per_class else set()  # images without a true box have counts, but no AP
    curves = {iou: np.mean(list(compute_curves(matches, iou).values()), axis=0) for iou in ious}
    reported = match_reported(matches.truth, matches.detections, rule)
    object_counts, detection_counts, _ = reported.count_per_image()
    return {
        "map50": compute_mean_ap(per_class) if per_class else None,
        "map75": float(curves[0.75].mean()) if per_class else None,
        "map50_95": float(np.mean([curves[iou] for iou in COCO_IOUS])) if per_class else None,
        "worst_domain_map50": min(per_domain.values(), default=None),
        "ada": compute_average_domain_accuracy(matches, masks.values()),
        "count_error": float(abs(detection_counts - object_counts).mean()),
        "count_bias": float((detection_counts - object_counts).mean()),
        "threshold": rule.threshold,
        "class_thresholds": dict(rule.class_thresholds),
        "per_class": per_class,
        "per_domain": per_domain,
        "per_domain_class": per_domain_class,
        "counts": {domain: compute_class_counts(reported, mask) for domain, mask in masks.items()},
        "images": {domain: int(mask.sum()) for domain, mask in masks.items()},
        "curves": {str(iou): curves[iou].round(4).tolist() for iou in CURVE_IOUS if per_class},
    }


# Matching, by pycocotools' rule, for all images and IoU thresholds at once

MAX_PAIRS = 2**17  # in one chunk, which bounds the memory


def concatenate_boxes(images: Sequence[tuple[Any, Any, Any]]) -> Boxes:
    """Join each image's (class indices, x1 y1 x2 y2, values), rounded as the JSON files hold them."""
    labels, corners, values = (np.concatenate(column).astype(np.float64) for column in zip(*images, strict=True))
    image = np.repeat(np.arange(len(images)), [len(image_labels) for image_labels, _, _ in images])
    xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    return Boxes(image, labels.astype(np.int64), xywh.round(3), values.round(6))


def build_ground_truth(records: list[datasets.Record], classes: list[str]) -> GroundTruth:
    labels_of = {name: [label] for label, name in enumerate(classes)} | {datasets.ANY_CLASS: [*range(len(classes))]}
    images = []
    for record in records:
        kinds = np.where(record.difficult, DIFFICULT, np.where(record.crowd, CROWD, ORDINARY))
        rows = [row for row, name in enumerate(record.labels) for _ in labels_of[name]]
        labels = [label for name in record.labels for label in labels_of[name]]
        images.append((labels, record.boxes[rows], kinds[rows]))
    return GroundTruth(concatenate_boxes(images), [record.domain for record in records], classes)


def relabel_boxes(boxes: Boxes, names: Sequence[str], classes: Sequence[str]) -> Boxes:
    """Convert labels that index `names` to labels that index `classes`, and drop the boxes whose name is not there."""
    distinct = list(dict.fromkeys(names))
    indices = dict(zip(distinct, dg.match_class_names(distinct, classes), strict=True))
    labels = np.array([-1 if indices[name] is None else indices[name] for name in names], int)[boxes.label]
    return boxes._replace(label=labels).select(labels >= 0)


def rank_within_groups(keys: np.ndarray) -> np.ndarray:
    """For sorted keys, return how many equal ones precede each."""
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))


def find_overlaps(truth: Boxes, detections: Boxes, num_classes: int, min_overlap: float) -> tuple[np.ndarray, ...]:
    """Return (detection index, true box index, overlap) of the pairs of one image and class with `min_overlap`.

    The overlap is IoU, or for a crowd the fraction of the detection inside it. Each image and class gets its own
    interval of one long x axis, so that two binary searches find the few true boxes that a detection can touch.
    """
    all_x = np.concatenate([[0], truth.get_corners()[:, ::2].ravel(), detections.get_corners()[:, ::2].ravel()])
    interval = np.ptp(all_x) + 1
    true_left = (truth.image * num_classes + truth.label) * interval + truth.xywh[:, 0]
    left = (detections.image * num_classes + detections.label) * interval + detections.xywh[:, 0]
    order = np.argsort(true_left, kind="stable")
    max_right = np.maximum.accumulate((true_left + truth.xywh[:, 2])[order])
    first = np.searchsorted(max_right, left)
    counts = (np.searchsorted(true_left[order], left + detections.xywh[:, 2], "right") - first).clip(min=0)

    x, y, w, h = detections.xywh.T.copy()
    true_x, true_y, true_w, true_h = truth.xywh[order].T.copy()
    bottom, true_bottom = y + h, true_y + true_h
    boundaries = np.searchsorted(counts.cumsum(), np.arange(MAX_PAIRS, counts.sum(), MAX_PAIRS))
    pairs = []
    for chunk in np.split(np.arange(len(left)), boundaries):
        d = np.repeat(chunk, counts[chunk])  # the detection of each pair
        t = first[d] + rank_within_groups(d)  # and its true box
        height = np.minimum(bottom[d], true_bottom[t]) - np.maximum(y[d], true_y[t])
        near = np.flatnonzero(height > 0)
        d, t = d[near], t[near]
        width = np.minimum(x[d] + w[d], true_x[t] + true_w[t]) - np.maximum(x[d], true_x[t])
        intersection = height[near] * width.clip(min=0)
        area = w[d] * h[d]
        union = np.where(truth.value[order[t]] == CROWD, area, area + true_w[t] * true_h[t] - intersection)
        overlap = np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)
        keep = overlap >= min_overlap
        pairs.append((d[keep], order[t[keep]], overlap[keep]))
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


class Matches:
    """The detections, sorted by image, class and score, and their outcome at each of `ious`."""

    def __init__(
        self,
        truth: GroundTruth,
        detections: Boxes,
        ious: Iterable[float] = (*COCO_IOUS, *CURVE_IOUS),
        max_detections: int | None = None,
    ) -> None:
        num_classes = len(truth.classes)
        detections = detections.select(np.lexsort((-detections.value, detections.label, detections.image)))
        if max_detections:
            ranks = rank_within_groups(detections.image * num_classes + detections.label)
            detections = detections.select(ranks < max_detections)
        self.truth = truth
        self.detections = detections
        self.ious = sorted(set(ious))
        self.ranking = np.argsort(-detections.value, kind="stable")
        thresholds = np.minimum(self.ious, 1 - 1e-10)
        d, t, overlap = find_overlaps(truth.boxes, detections, num_classes, min(0.5, *thresholds))

        is_crowd = truth.boxes.value[t] != ORDINARY
        self.crowd_overlap = np.zeros(len(detections.image))  # the largest with a crowd or a difficult box
        np.maximum.at(self.crowd_overlap, d[is_crowd], overlap[is_crowd])
        d, t, overlap = d[~is_crowd], t[~is_crowd], overlap[~is_crowd]
        order = np.lexsort((t, overlap, d))  # the best of a detection's pairs comes last
        d, t, overlap = d[order], t[order], overlap[order]
        is_best = (np.diff(d, append=-1) != 0) & (overlap >= 0.5)
        self.nearest = np.full(len(detections.image), -1)  # each detection's best true box, from IoU 0.5
        self.nearest[d[is_best]] = t[is_best]

        # Matching is greedy, by score. Round r matches the r-th detection of every image and class at once.
        candidates, candidate_of_pair = np.unique(d, return_inverse=True)
        rounds = rank_within_groups((detections.image * num_classes + detections.label)[candidates])[candidate_of_pair]
        self.matched_box = np.full((len(detections.image), len(thresholds)), -1)
        self.is_found = np.zeros((len(truth.boxes.image), len(thresholds)), bool)  # of each true box
        for pairs in np.split(np.argsort(rounds, kind="stable"), np.bincount(rounds).cumsum())[:-1]:
            starts = np.flatnonzero(np.diff(d[pairs], prepend=-1))
            is_available = (overlap[pairs, None] >= thresholds) & ~self.is_found[t[pairs]]
            choice = np.maximum.reduceat(np.where(is_available, pairs[:, None], -1), starts)
            is_matched = choice >= 0
            self.matched_box[d[pairs[starts]]] = np.where(is_matched, t[choice], -1)
            self.is_found[t[choice[is_matched]], np.nonzero(is_matched)[1]] = True
        self.is_hit = self.matched_box >= 0  # the true positives
        self.is_counted = self.is_hit | (self.crowd_overlap[:, None] < thresholds)  # the true and the false positives

    def compute_totals(self) -> dg.Json:
        """Return the number of true objects, and the precision and recall at the first IoU."""
        object_count = int((self.truth.boxes.value == ORDINARY).sum())
        hit_count = int(self.is_hit[:, 0].sum())
        precision = hit_count / max(1, int(self.is_counted[:, 0].sum()))
        return {"objects": object_count, "precision": precision, "recall": hit_count / max(1, object_count)}

    def count_per_image(self, threshold: float = -np.inf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Count each image's true objects, its detections above a score, and the objects nearest to one of those."""
        truth, image_count = self.truth.boxes, len(self.truth.domains)
        has_nearest = self.nearest >= 0
        keep = (self.detections.value > threshold) & (has_nearest | (self.crowd_overlap < 0.5))
        object_counts = np.bincount(truth.image[truth.value == ORDINARY], minlength=image_count)
        detection_counts = np.bincount(self.detections.image[keep], minlength=image_count)
        hit_counts = np.bincount(truth.image[np.unique(self.nearest[keep & has_nearest])], minlength=image_count)
        return object_counts, detection_counts, hit_counts


# Counting: the detections above a threshold, with each object once

SAME_OBJECT_IOU = 0.6  # above this, detections of two classes of one group are one object
MIN_OVERLAP_FRACTION = 0.05  # of the rarer class's boxes; fewer overlaps between two classes are labelling errors
MIN_CLASS_F1 = 0.5  # a class with less would get so low a threshold that most of its detections are false
MIN_IMAGES = 10  # fewer give no reliable figure


def find_cross_class_overlaps(boxes: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs, in both orders, of boxes of different classes that seem to be one object."""
    classless = boxes._replace(label=np.zeros_like(boxes.label), value=np.zeros_like(boxes.value))
    first, second, _ = find_overlaps(classless, classless, 1, SAME_OBJECT_IOU)
    differs = boxes.label[first] != boxes.label[second]
    return first[differs], second[differs]


def group_classes(truth: GroundTruth) -> dict[str, int]:
    """Put classes whose true boxes coincide, as a person's and a coat's do, in different groups."""
    boxes = truth.boxes.select(truth.boxes.value == ORDINARY)
    num_classes = len(truth.classes)
    overlap_counts = np.zeros((num_classes, num_classes))
    if num_classes > 1:
        np.add.at(overlap_counts, tuple(boxes.label[index] for index in find_cross_class_overlaps(boxes)), 1)
    box_counts = np.bincount(boxes.label, minlength=num_classes)
    coincide = overlap_counts > MIN_OVERLAP_FRACTION * np.minimum.outer(box_counts, box_counts)
    groups: list[int] = []
    for label in range(num_classes):
        taken = set(itertools.compress(groups, coincide[label]))
        groups.append(next(group for group in itertools.count() if group not in taken))
    return {name: group for name, group in zip(truth.classes, groups, strict=True) if group}


def match_reported(truth: GroundTruth, detections: Boxes, rule: CountingRule) -> Matches:
    """Match, at IoU 0.5, the detections that prediction would report."""
    detections = detections.select(detections.value > np.array(rule.get_thresholds(truth.classes))[detections.label])
    if len(truth.classes) > 1:  # non-maximum suppression between the classes of each group
        detections = detections.select(np.argsort(-detections.value, kind="stable"))
        groups = np.array(rule.get_groups(truth.classes))[detections.label]
        worse, better = find_cross_class_overlaps(detections)
        competes = (better < worse) & (groups[better] == groups[worse])
        worse, better = worse[competes], better[competes]
        keep, previous = np.ones(len(groups), bool), None
        while previous is None or (keep != previous).any():
            previous, keep = keep, np.ones_like(keep)
            keep[worse[previous[better]]] = False  # only a detection that is kept suppresses another
        detections = detections.select(keep)
    return Matches(truth, detections, [0.5])


def choose_threshold(
    truth: GroundTruth, detections: Boxes, classes: list[str], rule: CountingRule, min_f1: float = 0
) -> float | None:
    """Return the score above which these classes have the highest F1 at IoU 0.5, if that exceeds `min_f1`."""
    labels = [truth.classes.index(name) for name in classes]
    detections = detections.select(np.isin(detections.label, labels))
    object_count = int((np.isin(truth.boxes.label, labels) & (truth.boxes.value == ORDINARY)).sum())
    max_count = 10 * object_count + 100  # F1 is poor long before this many detections
    min_score = float(np.sort(detections.value)[::-1][max_count:].max(initial=0))
    matches = match_reported(truth, detections, CountingRule(min_score, {}, rule.class_groups))
    ranking = matches.ranking[matches.is_counted[matches.ranking, 0]]
    scores = np.append(matches.detections.value[ranking], min_score)
    f1 = 2 * matches.is_hit[ranking, 0].cumsum() / (np.arange(1, len(ranking) + 1) + object_count)
    f1[np.diff(scores) == 0] = 0  # no threshold separates equal scores
    if not (f1 > min_f1).any():
        return None
    best = int(f1.argmax())
    return float(scores[best : best + 2].mean())


# Running a detector

GPU_BATCH_SIZE = 8


class Predictor:
    """A copy of a detector with a checkpoint's weights, prepared for inference on images resized as in training."""

    def __init__(self, detector: nn.Module, checkpoint: dg.Json, config: dg.Config) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.classes: list[str] = checkpoint["classes"]
        self.rule = CountingRule(checkpoint["threshold"], checkpoint["class_thresholds"], checkpoint["class_groups"])
        if config.threshold is not None:
            self.rule = CountingRule(config.threshold, {}, checkpoint["class_groups"])
        self.device = next(detector.parameters()).device
        self.dtype = dg.choose_precision(config.precision, self.device)
        self.batch_size = GPU_BATCH_SIZE if self.device.type == "cuda" else 1
        if self.device.type == "cpu" and config.size == "small":  # its layers are too small to divide among cores
            self.batch_size = torch.get_num_threads()
        self.thread_count = datasets.count_workers(config.workers)
        self.network: Any = copy.deepcopy(detector).eval().requires_grad_(False)
        self.network.load_state_dict(checkpoint["detector"])
        fold_norms(self.network)
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(self.dtype).to(memory_format=torch.channels_last)

    def convert_image(self, image: Image.Image) -> Tensor:
        """Return uint8 pixels [3, H, W], in pinned memory for a GPU."""
        pixels = torch.empty(image.height, image.width, 3, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        pixels.numpy()[:] = np.asarray(image)
        return pixels.permute(2, 0, 1)

    @cached_property
    def core_pool(self) -> ThreadPoolExecutor:
        """Threads that each compute on one core."""

        def use_one_core() -> None:
            torch.get_num_threads()  # a thread's first call into torch resets its count, so that must come first
            torch.set_num_threads(1)

        return ThreadPoolExecutor(self.batch_size, initializer=use_one_core)

    def get_batch_key(self, image: Tensor) -> object:
        """Consecutive images with equal keys can share a batch."""
        return self.device.type == "cpu" or image.shape

    def detect_batch(self, images: Sequence[Tensor], score_floor: float) -> list[dg.Detections]:
        """Return the detections, on the CPU, of resized uint8 images [3, H, W]. A CPU takes an image for each core."""
        if self.device.type != "cpu":
            return self.run_network(images, score_floor)
        if not 1 < len(images) == self.batch_size:
            return [self.run_network([image], score_floor)[0] for image in images]
        thread_count = torch.get_num_threads()
        try:
            return list(self.core_pool.map(lambda image: self.run_network([image], score_floor)[0], images))
        finally:
            torch.set_num_threads(thread_count)  # the pool has also changed the default of new threads

    @torch.no_grad()
    def run_network(self, images: Sequence[Tensor], score_floor: float) -> list[dg.Detections]:
        batch = torch.stack([dg.copy_to_device(image, self.device) for image in images]) / 255
        height, width = batch.shape[2:]
        multiple = self.network.transform.size_divisible
        batch = F.pad(batch, (0, -width % multiple, 0, -height % multiple))
        sizes = dg.copy_to_device([(height, width)] * len(images), self.device)
        with dg.set_precision(self.device, self.dtype):
            detections = self.network.detect(batch, sizes, score_floor)
        boxes, labels, scores, image_indices = torch.column_stack(detections).cpu().split([4, 1, 1, 1], dim=1)
        detections = dg.Detections(boxes, labels[:, 0].long(), scores[:, 0], image_indices[:, 0].long())
        return detections.split_by_image(len(images))

    def detect_records(self, records: list[datasets.Record], as_trained: bool) -> Iterator[tuple[dg.Detections, float]]:
        """Yield each record's detections in its own pixels, and its scale. Here every image is resized as trained."""

        def load_image(record: datasets.Record) -> tuple[datasets.Record, float, Tensor]:
            scale = self.config.get_scale(record.size, record.domain)
            size = datasets.scale_size(record.size, scale)
            image = datasets.read_image(record.path).resize(size, Image.Resampling.BILINEAR)
            return record, scale, self.convert_image(image)

        loaded = datasets.map_in_threads(load_image, records, self.thread_count, depth=4 * self.batch_size)
        for _, group in itertools.groupby(loaded, lambda item: self.get_batch_key(item[2])):
            for batch in itertools.batched(group, self.batch_size):
                results = self.detect_batch([pixels for _, _, pixels in batch], self.get_score_floor())
                for (record, scale, _), detections in zip(batch, results, strict=True):
                    yield rescale_detections(detections, datasets.scale_size(record.size, scale), record.size), scale

    def get_score_floor(self) -> float:
        """Return the lowest score that mAP considers."""
        return min(self.network.score_floor, *self.rule.get_thresholds(self.classes))


def rescale_detections(detections: dg.Detections, size: tuple[int, int], new_size: tuple[int, int]) -> dg.Detections:
    return detections._replace(boxes=detections.boxes * torch.tensor(new_size * 2) / torch.tensor(size * 2))


def fold_norms(module: nn.Module) -> None:
    """Fold each norm into the convolution declared before it, unless a module says that they do not run in order."""
    if getattr(module, "keeps_norms", False):
        return
    for (_, layer), (name, norm) in itertools.pairwise(list(module.named_children())):
        if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d | dg.FrozenNorm):
            assert norm.running_mean is not None and norm.running_var is not None
            layer.weight, layer.bias = fuse_conv_bn_weights(
                layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            setattr(module, name, nn.Identity())
    for child in module.children():
        fold_norms(child)


def detect_split(
    predictor: Predictor, splits: datasets.Splits, records: list[datasets.Record], as_trained: bool
) -> tuple[Boxes, np.ndarray]:
    """Return the detections of the classes that each record's domain labels, and each record's scale.

    Under torchrun, the processes share the images.
    """
    torch.backends.cudnn.benchmark = False  # its trials cost more than they save on one pass
    order = sorted(range(len(records)), key=lambda index: records[index].size)  # equal sizes share a batch
    indices = order[dg.get_rank() :: dg.get_world_size()]
    results = {}
    progress_line = dg.ProgressLine("scoring image")
    outputs = predictor.detect_records([records[index] for index in indices], as_trained)
    for index, (detections, scale) in zip(indices, outputs, strict=True):
        results[index] = (detections.labels.numpy() - 1, detections.boxes.numpy(), detections.scores.numpy()), scale
        progress_line.update(len(results), len(indices))
    if dist.is_initialized():
        parts = [results] * dg.get_world_size()
        dist.all_gather_object(parts, results)
        results = {index: result for part in parts for index, result in part.items()}
    images, scales = zip(*(results[index] for index in range(len(records))), strict=True)
    boxes = relabel_boxes(concatenate_boxes(images), predictor.classes, splits.classes)
    is_labelled = np.array([splits.get_labelled_mask(record.domain) for record in records])
    return boxes.select(is_labelled[boxes.image, boxes.label]), np.array(scales)


# Validating and testing a run's checkpoints

TRAINING_SAMPLE_SIZE = 24  # images that show how well the model fits its training set
MIN_TRAINING_MAP = 0.6  # below this on its own training images, a model is under-trained


def describe_checkpoint(config: dg.Config, splits: datasets.Splits, previous: dg.Json | None) -> dg.Json:
    """Return the metadata of a run's checkpoints. `previous` is the checkpoint that it resumes or fine-tunes."""
    previous = previous or {}
    scales = list(previous.get("camera_scales", []))
    for records in datasets.group_by_domain(splits.train).values():
        scales.append(float(np.median([config.get_scale(record.size, record.domain) for record in records])))
    sizes = {tuple(sorted(record.size)) for record in splits.train if record.domain not in config.zooms}
    class_groups = group_classes(build_ground_truth(splits.train, splits.classes))
    return datasets.describe_run(config, splits) | {
        "threshold": previous.get("threshold", 0.5),
        "class_thresholds": previous.get("class_thresholds", {}),
        "class_groups": previous.get("class_groups", {}) | class_groups,
        "camera_scales": sorted({round(4 * math.log2(scale)): scale for scale in scales}.values()),  # by quarter octave
        "training_sizes": sorted(sizes.union(previous.get("training_sizes", []))),
        "seen": previous.get("seen", []),  # signatures of images, which dg_support adds when the run finishes
        "seen_paths": previous.get("seen_paths", []),
        "has_own_signatures": config.resume and "trainer" in previous and previous["has_own_signatures"],
    }


def validate_checkpoint(predictor: Predictor, splits: datasets.Splits) -> dg.Json:
    """Return the predictor's checkpoint, with its validation figures and the thresholds that are best there."""
    checkpoint, config = predictor.checkpoint, predictor.config
    predictor.rule = rule = CountingRule(*(checkpoint[key] for key in CountingRule._fields))  # without --threshold
    truth = build_ground_truth(splits.val, splits.classes)
    detections, _ = detect_split(predictor, splits, splits.val, as_trained=True)
    if not config.fine_tunes or len(splits.val) >= MIN_IMAGES:
        # A class that some sources do not label can score low, so it gets a threshold of its own.
        partial = sorted({name for domain in splits.domains for name in splits.unlabelled.get(domain, [])})
        others = [name for name in splits.classes if name not in partial] or splits.classes
        thresholds = {name: choose_threshold(truth, detections, [name], rule, MIN_CLASS_F1) for name in partial}
        rule = rule._replace(
            threshold=choose_threshold(truth, detections, others, rule) or rule.threshold,
            class_thresholds={name: threshold for name, threshold in thresholds.items() if threshold},
        )
    matches = Matches(truth, detections, [0.5], config.max_detections)
    validation = {"map50": compute_mean_ap(compute_average_precisions(matches, 0.5)), "images": len(splits.val)}
    validation |= match_reported(truth, detections, rule).compute_totals()
    return checkpoint | rule._asdict() | {"validation": validation}


class Results(NamedTuple):
    records: list[datasets.Record]
    matches: Matches
    metrics: dg.Json


def score_checkpoint(predictor: Predictor, splits: datasets.Splits) -> Results:
    """Score the test images or, without any, the validation images."""
    split = "test" if splits.test else "val"
    records = splits.test or splits.val
    detections, scales = detect_split(predictor, splits, records, as_trained=False)
    truth = build_ground_truth(records, splits.classes)
    matches = Matches(truth, detections, max_detections=predictor.config.max_detections)
    metrics = compute_metrics(matches, predictor.rule) | {"split": split, "epoch": predictor.checkpoint["epoch"]}
    metrics["scales"] = {name: float(np.median(scales[np.array(truth.domains) == name])) for name in metrics["images"]}
    if sample := splits.train[:: max(1, len(splits.train) // TRAINING_SAMPLE_SIZE)]:
        detections, _ = detect_split(predictor, splits, sample, as_trained=True)
        precisions = compute_average_precisions(
            Matches(build_ground_truth(sample, splits.classes), detections, [0.5]), 0.5
        )
        metrics["train_map50"] = compute_mean_ap(precisions) if precisions else None
    return Results(records, matches, metrics)


def write_results(directory: Path, results: Results, splits: datasets.Splits) -> dg.Outcome:
    """Write and print the results. metrics.json comes last, and marks a finished run."""
    if dg.get_rank() == 0:
        dg.write_text(directory / "ground_truth.json", json.dumps(convert_truth_to_coco(results, splits)))
        dg.write_text(directory / "predictions.json", format_coco_detections(results.matches.detections))
        dg.write_text(directory / "metrics.json", json.dumps(results.metrics))
    return print_results(directory, results.metrics)


def print_finished_run(config: dg.Config) -> dg.Outcome | None:
    """Print the results of a run that --resume finds finished. Such a run is never rewritten."""
    directory = Path(config.out or "")
    if not config.resume or not (directory / "metrics.json").exists():
        return None
    dg.log_message(f"{directory} has finished, and is left as it is.")
    return print_results(directory, dg.read_json(directory / "metrics.json"))


def print_results(directory: Path, metrics: dg.Json) -> dg.Outcome:
    dg.log_message(f"\nEpoch {metrics['epoch']} on the {metrics['split']} split, AP50 in per cent:\n")
    dg.log_message("\n".join([format_metrics(metrics), "", *list_caveats(metrics)]))
    if dg.has_support():
        dg.log_message(f"Report: {directory / 'report.html'}")
    else:
        dg.log_message(f"Results: {directory}. The report and the domain probe need the directory dg_support/.")
    return dg.Outcome(directory, metrics)


def list_categories(classes: Sequence[str]) -> list[dg.Json]:
    return [{"id": label, "name": name} for label, name in enumerate(classes, 1)]


def convert_truth_to_coco(results: Results, splits: datasets.Splits) -> dg.Json:
    images = []
    for image_id, record in enumerate(results.records, 1):
        size = {"width": record.size[0], "height": record.size[1]}
        images.append({"id": image_id, "file_name": splits.get_name(record)} | size | {"domain": record.domain})
    annotations: list[dg.Json] = []
    for image, label, xywh, kind in zip(*(column.tolist() for column in results.matches.truth.boxes), strict=True):
        entry = {"id": len(annotations) + 1, "image_id": image + 1, "category_id": label + 1, "bbox": xywh}
        entry |= {"area": round(xywh[2] * xywh[3], 3), "iscrowd": int(kind != ORDINARY)}
        annotations.append(entry | {"difficult": 1} if kind == DIFFICULT else entry)
    return {"info": {}, "images": images, "annotations": annotations, "categories": list_categories(splits.classes)}


def format_coco_detections(detections: Boxes) -> str:
    """Filling a template is several times as fast as serialising a dict for each detection."""
    template = '{"image_id": %d, "category_id": %d, "bbox": [%.3f, %.3f, %.3f, %.3f], "score": %.6f}'
    table = np.column_stack([detections.image + 1, detections.label + 1, detections.xywh, detections.value])
    return "[" + ", ".join([template] * len(table)) % tuple(table.ravel().tolist()) + "]"


# The tables


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def build_ap_table(metrics: dg.Json) -> list[list[str]]:
    """Return AP50 by domain and class."""
    classes = list(metrics["per_class"])
    table = [["domain", "images", *classes, "mAP50"]]
    for domain, precisions in metrics["per_domain_class"].items():
        figures = [*map(precisions.get, classes), metrics["per_domain"].get(domain)]
        table.append([domain, str(metrics["images"][domain]), *map(format_percent, figures)])
    figures = [*metrics["per_class"].values(), metrics["map50"]]
    table.append(["all images", str(sum(metrics["images"].values())), *map(format_percent, figures)])
    return table


def build_overall_table(metrics: dg.Json) -> list[list[str]]:
    figures = {
        "mAP50": format_percent(metrics["map50"]),
        "mAP50:95": format_percent(metrics["map50_95"]),
        "worst domain": format_percent(metrics["worst_domain_map50"]),
        "ADA": format_percent(metrics["ada"]),
        "count error": f"{metrics['count_error']:.1f}",
        "count bias": f"{metrics['count_bias']:+.1f}",
    }
    return [list(figures), list(figures.values())]


def format_metrics(metrics: dg.Json) -> str:
    return f"{dg.format_table(build_ap_table(metrics))}\n\n{dg.format_table(build_overall_table(metrics))}"


def list_caveats(metrics: dg.Json) -> list[str]:
    lines = []
    if (image_count := sum(metrics["images"].values())) < MIN_IMAGES:
        lines.append(f"These figures come from only {image_count} image(s), which is too few to be reliable.")
    if metrics["map50"] is None:
        lines.append(f"These images have no true box. They give {metrics['count_error']:.2f} false alarms each.")
    if (train_map := metrics.get("train_map50")) is not None and train_map < MIN_TRAINING_MAP:
        lines.append(
            f"The model is under-trained: its mAP50 is only {format_percent(train_map)} on its own training images. "
            "Train for more --epoch-steps, or start from stronger weights."
        )
    return lines


def main(argv: Sequence[object] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=dg.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("score", help="score COCO detections against COCO ground truth").add_argument
    add("truth", type=dg.expand_path, metavar="GT.json")
    add("detections", type=dg.expand_path, metavar="PRED.json")
    add("--iou", type=dg.make_range_type(float, 1e-6, 1), help="also give AP per class and mAP at this IoU")
    add("--threshold", type=float, default=0.5, help="count the detections above this score (0.5)")
    add("--max-detections", type=dg.make_range_type(int, 1), help="score this many per image and class (COCO: 100)")
    add("--classes", help="select, rename and merge classes, as for training")
    add("--json", action="store_true", help="print the metrics as JSON, which compare takes as a file")
    add = commands.add_parser("compare", help="compare finished runs, and files from score --json").add_argument
    add("runs", type=dg.expand_path, nargs="+", metavar="RUN")
    add("--html", type=dg.expand_path, metavar="PAGE", help="also write the tables and curves as a page")
    add("--csv", type=dg.expand_path, metavar="FILE", help="also write each run's figures as CSV")
    add("--latex", type=dg.expand_path, metavar="FILE", help="also write the tables as LaTeX")
    add("--against", metavar="RUN", help="compare every group with this one, given by its name or a directory")
    args = parser.parse_args(None if argv is None else list(map(str, argv)))
    with dg.exit_on_error():
        if args.command == "score":
            print(dg.import_support("reports.scoring", "evaluate.py score").score_files(args))
        else:
            comparison = dg.import_support("reports.comparison", "evaluate.py compare")
            print(comparison.compare_runs(args.runs, args.html, args.csv, args.latex, args.against))


if __name__ == "__main__":
    main()
