"""Detects objects in images of any size. An image's result depends on that image alone.

An image of about a size that training saw is resized as in training. Any other is either sharper than those, so that
resizing is right, or shows another field of view, so that it must be tiled at a training camera's scale. The image's
own detections choose between these readings.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import batched_nms

import datasets
import dg_common as dg
import evaluate

from . import tiles
from .inputs import Input, Pixels, Source, get_size, iterate_inputs

MIN_TILE_SIDE = 1024
MAX_OCTAVES = 0.25  # by which two sizes or scales differ if they count as the same
ENOUGH_DETECTIONS = 10  # in a sample of tiles, to compare the two readings


class Prediction(TypedDict):
    boxes: Tensor  # [n, 4]: x1 y1 x2 y2 in the image's pixels
    labels: Tensor  # [n], from 1
    scores: Tensor  # [n], highest first
    names: list[str]
    scale: float | list[float]  # by which the image was enlarged; a list if several were given
    reading: str  # "resized", "tiled", or "given" by the scale
    image: str | None  # the file, if it came from one


class Job(NamedTuple):
    """A decoded image. `resized` is its only tile at its only scale, if it has just one."""

    name: str | None
    pixels: Pixels
    scales: list[float]
    reading: str
    resized: Tensor | None


class Failure(NamedTuple):
    name: str | None
    error: dg.InputError


def is_near(a: Sequence[float] | float, b: Sequence[float] | float) -> bool:
    return bool(np.all(abs(np.log2(np.divide(a, b))) <= MAX_OCTAVES))


def format_readings(readings: Counter[str]) -> str:
    descriptions = {
        "resized": "resized as in training",
        "tiled": "tiled at a training camera's scale",
        "given": "at --scale",
    }
    return "Images: " + ", ".join(f"{count} {descriptions[reading]}" for reading, count in sorted(readings.items()))


class TilingPredictor(evaluate.Predictor):
    """A trained detector. Call it on an image, a directory, or a list of paths, PIL images, arrays or tensors."""

    def __init__(self, detector: nn.Module, checkpoint: dg.Json, config: dg.Config) -> None:
        super().__init__(detector, checkpoint, config)
        self.has_two_readings = "image_size" not in config.given and config.data not in dg.PAPER_SETS
        self.antialias = checkpoint["format"] >= 3  # earlier formats were trained on images shrunk without it
        if config.data in dg.PAPER_SETS and not config.scale:
            self.tile_side, self.tile_overlap = 2**31, 0
        elif checkpoint["format"] >= 4 and any(isinstance(module, nn.GroupNorm) for module in detector.modules()):
            # GroupNorm pools over its input, so on a wide empty background it amplifies noise into objects.
            self.tile_side = 2 * (config.crop or config.image_size)
            self.tile_overlap = self.tile_side // 3
        elif config.crop:
            self.tile_overlap = max(config.crop, 128)
            self.tile_side = max(MIN_TILE_SIDE, 3 * self.tile_overlap)
        else:
            self.tile_side = max(MIN_TILE_SIDE, config.max_aspect * config.image_size)
            self.tile_overlap = min(config.image_size, self.tile_side // 3)

    def __call__(
        self, images: Source | Iterable[Source], threshold: float | None = None, classes: Sequence[str] | None = None
    ) -> list[Prediction]:
        return list(self.stream(images, threshold, classes))

    def stream(
        self, images: Source | Iterable[Source], threshold: float | None = None, classes: Sequence[str] | None = None
    ) -> Iterator[Prediction]:
        """Yield each image's objects, reading only a few images ahead. `classes` limits them to these names."""
        thresholds = self.build_thresholds(threshold, classes)
        for result in self.detect_inputs(iterate_inputs(images), min(thresholds)):
            if isinstance(result, Failure):
                raise result.error
            yield self.build_prediction(*result, thresholds, self.classes)

    def build_thresholds(self, threshold: float | None = None, classes: Sequence[str] | None = None) -> list[float]:
        """Return each class's threshold, which is infinite for a class that is not selected."""
        if threshold is not None and not 0 <= threshold <= 1:
            raise ValueError(f"threshold: expected a value from 0 to 1, got {threshold}")
        thresholds = self.rule.get_thresholds(self.classes) if threshold is None else [threshold] * len(self.classes)
        names = self.classes if classes is None else [classes] if isinstance(classes, str) else list(classes)
        indices = dg.match_class_names(names, self.classes)
        if None in indices:
            raise dg.InputError(
                f"classes: the model has no {names[indices.index(None)]}; it has {', '.join(self.classes)}"
            )
        return [value if index in indices else math.inf for index, value in enumerate(thresholds)]

    def select_objects(self, detections: dg.Detections, thresholds: list[float]) -> dg.Detections:
        """Keep what scores above its threshold, with each object under one class of each group."""
        selected = torch.tensor(thresholds) < math.inf
        # A class that is not selected still suppresses its rivals, so that its objects are not reported under theirs.
        minimum = torch.where(selected, torch.tensor(thresholds), torch.tensor(self.rule.get_thresholds(self.classes)))
        detections = detections.select(detections.scores > minimum[detections.labels - 1])
        if len(self.classes) == 1:
            return detections.select(selected[detections.labels - 1])
        groups = torch.tensor(self.rule.get_groups(self.classes))[detections.labels - 1]
        detections = detections.select(
            batched_nms(detections.boxes, detections.scores, groups, evaluate.SAME_OBJECT_IOU)
        )
        return detections.select(selected[detections.labels - 1])

    def build_prediction(
        self, job: Job, detections: dg.Detections, thresholds: list[float], names: list[str]
    ) -> Prediction:
        boxes, labels, scores, _ = self.select_objects(detections, thresholds)
        return Prediction(
            boxes=boxes,
            labels=labels,
            scores=scores,
            names=[names[label - 1] for label in labels.tolist()],
            scale=job.scales[0] if len(job.scales) == 1 else job.scales,
            reading=job.reading,
            image=job.name,
        )

    def detect_records(self, records: list[datasets.Record], as_trained: bool) -> Iterator[tuple[dg.Detections, float]]:
        inputs = (Input(partial(datasets.read_image, record.path), domain=record.domain) for record in records)
        readings: Counter[str] = Counter()
        for result in self.detect_inputs(inputs, self.get_score_floor(), as_trained):
            if isinstance(result, Failure):
                raise result.error
            job, detections = result
            readings[job.reading] += 1
            yield detections, job.scales[0]
        if not as_trained:
            dg.log_message(format_readings(readings))

    def detect_inputs(
        self, inputs: Iterable[Input], score_floor: float, as_trained: bool = False
    ) -> Iterator[tuple[Job, dg.Detections] | Failure]:
        """Yield each input's detections in its own pixels. Consecutive images share a batch."""
        score_floor = min(score_floor, self.checkpoint["threshold"], *self.rule.get_thresholds(self.classes))
        prepare_job = partial(self.prepare_job, given_scales=None if as_trained else self.config.scale)
        jobs = datasets.map_in_threads(prepare_job, inputs, self.thread_count, depth=2 * self.batch_size)

        def get_key(job: Job | Failure) -> object:
            return isinstance(job, Job) and job.resized is not None and self.get_batch_key(job.resized)

        for key, group in itertools.groupby(jobs, get_key):
            for batch in itertools.batched(group, self.batch_size if key else 1):
                images = [job.resized for job in batch if isinstance(job, Job) and job.resized is not None]
                outputs = iter(self.detect_batch(images, score_floor) if images else [])
                for job in batch:
                    if isinstance(job, Failure):
                        yield job
                    else:
                        yield self.finish_job(job, next(outputs, None), score_floor, as_trained)

    def prepare_job(self, source: Input, given_scales: list[float] | None) -> Job | Failure:
        try:
            pixels = source.read()
        except dg.InputError as error:
            return Failure(source.name, error)
        scales = given_scales or [self.config.get_scale(get_size(pixels), source.domain)]
        size = datasets.scale_size(get_size(pixels), scales[0])
        image_tiles = tiles.list_tiles(size, self.tile_side, self.tile_overlap)
        resized = next(self.cut_tiles(pixels, size, image_tiles)) if len(scales) == len(image_tiles) == 1 else None
        return Job(source.name, pixels, scales, "given" if given_scales else "resized", resized)

    def finish_job(
        self, job: Job, output: dg.Detections | None, score_floor: float, as_trained: bool
    ) -> tuple[Job, dg.Detections]:
        """`output` holds the detections of `job.resized`, if there is one."""
        size = get_size(job.pixels)
        if output is not None:
            detections = evaluate.rescale_detections(output, datasets.scale_size(size, job.scales[0]), size)
        else:
            parts = [self.detect_tiled(job.pixels, scale, score_floor) for scale in job.scales]
            detections = parts[0] if len(parts) == 1 else tiles.suppress_duplicates(tiles.concatenate_detections(parts))
        if job.reading == "resized" and self.has_two_readings and not as_trained:
            for scale in self.list_other_scales(size):
                tiled = self.detect_tiled(job.pixels, scale, score_floor, rival=detections)
                if self.compute_confidence(tiled.scores) > self.compute_confidence(detections.scores):
                    job, detections = job._replace(scales=[scale], reading="tiled"), tiled
        return job, detections

    def list_other_scales(self, size: tuple[int, int]) -> list[float]:
        """Return the training cameras' scales that resizing does not give, or none if training saw such a size."""
        cameras = self.checkpoint["camera_scales"]
        others = [scale for scale in cameras if not is_near(scale, self.config.get_scale(size))]
        if sizes := self.checkpoint["training_sizes"]:
            is_familiar = (abs(np.log2(np.divide(sizes, sorted(size)))) <= MAX_OCTAVES).all(1).any()
        else:  # formats 1 to 4 record only the scales
            is_familiar = len(others) < len(cameras)
        return [] if is_familiar else others

    def compute_confidence(self, scores: Tensor, coverage: float = 1.0) -> float:
        """Return the mean margin above the threshold, reduced if there are few detections.

        At a wrong scale, scores barely pass. `coverage` is the fraction of the image that the scores come from.
        """
        margins = scores[scores > self.checkpoint["threshold"]] - self.checkpoint["threshold"]
        return float(margins.sum()) / (len(margins) + 2 * coverage)

    def detect_tiled(
        self, pixels: Pixels, scale: float, score_floor: float, rival: dg.Detections | None = None
    ) -> dg.Detections:
        """Detect in every tile; or return `rival` as soon as enough tiles show it to be the more confident reading."""
        size = datasets.scale_size(get_size(pixels), scale)
        image_tiles = tiles.list_tiles(size, self.tile_side, self.tile_overlap)
        batches = itertools.batched(self.cut_tiles(pixels, size, image_tiles), self.batch_size)
        outputs = (output for batch in batches for output in self.detect_batch(batch, score_floor))
        parts = []
        for tile, output in zip(image_tiles, outputs, strict=True):
            parts.append(tile.select_reported(output))
            if rival is not None:
                scores, coverage = torch.cat([part.scores for part in parts]), len(parts) / len(image_tiles)
                count, rival_count = (int((x > self.checkpoint["threshold"]).sum()) for x in (scores, rival.scores))
                is_decided = max(count, coverage * rival_count) >= ENOUGH_DETECTIONS
                if is_decided and self.compute_confidence(scores, coverage) <= self.compute_confidence(rival.scores):
                    return rival
        detections = tiles.suppress_seam_duplicates(tiles.concatenate_detections(parts), image_tiles)
        return evaluate.rescale_detections(detections, size, get_size(pixels))

    def cut_tiles(self, pixels: Pixels, size: tuple[int, int], image_tiles: list[tiles.Tile]) -> Iterator[Tensor]:
        """Yield each tile [3, H, W] of the image scaled to `size`. On a CPU, only one tile is scaled at a time."""
        if isinstance(pixels, Image.Image) and (self.antialias or len(image_tiles) > 1):
            # Far beyond the training's enlargement, its bilinear filter would make objects look out of focus.
            is_enlarged = self.antialias and size[0] > 1.6 * max(1, *self.checkpoint["camera_scales"]) * pixels.width
            method = Image.Resampling.LANCZOS if is_enlarged else Image.Resampling.BILINEAR
            for tile in image_tiles:
                box = np.multiply(tile.get_box(), pixels.size * 2) / (size * 2)
                yield self.convert_image(pixels.resize(tile.get_size(), method, tuple(box.tolist())))
            return
        tensor = self.convert_image(pixels) if isinstance(pixels, Image.Image) else pixels
        scaled = F.interpolate(tensor[None].float(), size[::-1], mode="bilinear", antialias=self.antialias)[0]
        for left, top, right, bottom in map(tiles.Tile.get_box, image_tiles):
            yield scaled[:, top:bottom, left:right]
