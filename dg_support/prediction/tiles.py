"""Cuts a scaled image into overlapping tiles, and joins their detections."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import batched_nms

from dg_common import Detections

SEAM_MARGIN = 8  # pixels by which two tiles' areas overlap, because each locates an object a little differently
SAME_BOX_IOU = 0.5  # above this, two tiles or two scales have found the same object


class Span(NamedTuple):
    """A tile along one axis of the scaled image."""

    start: int
    end: int
    min_centre: float  # the tile reports the objects whose centres lie between these two
    max_centre: float


class Tile(NamedTuple):
    x: Span
    y: Span

    def get_box(self) -> tuple[int, int, int, int]:
        return self.x.start, self.y.start, self.x.end, self.y.end

    def get_size(self) -> tuple[int, int]:
        return self.x.end - self.x.start, self.y.end - self.y.start

    def select_reported(self, detections: Detections) -> Detections:
        """Move the tile's detections to the scaled image, and keep those that it reports."""
        boxes = detections.boxes + torch.tensor([self.x.start, self.y.start] * 2)
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).unbind(1)
        keep = (x >= self.x.min_centre) & (x <= self.x.max_centre) & (y >= self.y.min_centre) & (y <= self.y.max_centre)
        return detections._replace(boxes=boxes).select(keep)


def split_axis(length: int, max_side: int, overlap: int) -> list[Span]:
    """Return spans of equal length."""
    if length <= max_side:
        return [Span(0, length, -math.inf, math.inf)]
    count = math.ceil((length - overlap) / (max_side - overlap))
    side = min(length, 32 * math.ceil((length + (count - 1) * overlap) / count / 32))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    seams = [-math.inf, *((a + side + b) / 2 for a, b in itertools.pairwise(starts)), math.inf]
    return [
        Span(start, start + side, seams[i] - SEAM_MARGIN, seams[i + 1] + SEAM_MARGIN) for i, start in enumerate(starts)
    ]


def list_tiles(size: tuple[int, int], max_side: int, overlap: int) -> list[Tile]:
    """Return the tiles in an order in which every prefix is spread over the image."""
    tiles = [Tile(*spans) for spans in itertools.product(*(split_axis(length, max_side, overlap) for length in size))]
    golden_ratio_sequence = (0.5 + 0.618 * np.arange(len(tiles))) % 1
    return [tiles[rank] for rank in golden_ratio_sequence.argsort().argsort()]


def concatenate_detections(parts: Iterable[Detections]) -> Detections:
    return Detections(*map(torch.cat, zip(*parts, strict=True)))


def suppress_duplicates(detections: Detections) -> Detections:
    return detections.select(batched_nms(detections.boxes, detections.scores, detections.labels, SAME_BOX_IOU))


def suppress_seam_duplicates(detections: Detections, tiles: Sequence[Tile]) -> Detections:
    """Suppress along each seam. One suppression over a whole orthomosaic would take quadratic time."""
    for axis in (0, 1):
        for seam in sorted({tile[axis].min_centre + SEAM_MARGIN for tile in tiles})[1:]:
            centres = (detections.boxes[:, axis] + detections.boxes[:, axis + 2]) / 2
            is_near = (centres - seam).abs() <= 2 * SEAM_MARGIN
            parts = [detections.select(~is_near), suppress_duplicates(detections.select(is_near))]
            detections = concatenate_detections(parts)
    return detections.select(detections.scores.argsort(descending=True, stable=True))
