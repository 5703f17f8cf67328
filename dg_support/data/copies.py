"""Recognises copies of an image, also re-encoded, resized, flipped or rotated ones, whatever their labels.

A signature finds candidates: 512 bits of fine texture, because blank fields share their shading, and nine mean
colours, because flat drawings share their texture. The two images then confirm a copy, which a fixed camera's frames
are not. Roboflow's cropped and recoloured variants of a photograph declare it in their names.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import datasets
import dg_common as dg
from datasets import Record

from .pairing import parse_roboflow_original

SIDE, BITS = 32, 512
SIGNATURE = np.dtype(  # checkpoints store these bytes
    [
        ("content", "<u8"),  # equal for copies of a file
        ("original", "<u8"),  # equal for Roboflow's variants of one photograph; else 0
        ("texture", "<u2", BITS // 16),
        ("colour", "<f2", 27),
        ("detail", "<f4"),  # the fraction of the image that is not flat
        ("domain", "<u4"),
        ("objects", "<f2", (3, 2)),  # in x and y: the mean and deviation of the boxes' centres, and their mean size
    ]
)
MAX_TEXTURE_DISTANCE = 0.2  # the fraction of the bits in which a copy may differ; unrelated images differ in half
MAX_OBJECT_DISTANCE = 0.01  # a fraction of the image
CANDIDATE_COUNT = 5  # of each image
CONFIRMATION_SIDE = 512
WINDOW_SIDE = 5  # pixels, of the regions that a confirmation compares


@cache
def build_projections() -> np.ndarray:
    """Return random directions [pixels, BITS]. They come from a hash, and so are equal in every version of NumPy."""
    stream = np.frombuffer(hashlib.shake_128(b"dg-detection").digest(SIDE * SIDE * BITS // 8), np.uint8)
    return np.unpackbits(stream).reshape(SIDE * SIDE, BITS).astype(np.float32) * 2 - 1


def list_views(grid: np.ndarray) -> list[np.ndarray]:
    """Return the eight rotations and reflections."""
    return [np.rot90(side, turns) for side in (grid, grid.swapaxes(0, 1)) for turns in range(4)]


def hash_name(name: str) -> int:
    return int.from_bytes(hashlib.sha256(ascii(dg.fold_case(name)).encode()).digest()[:8], "little")


@cache
def sign_record(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """Return the signatures [8] of the image's views, and a projection [8, 64] of their thumbnails."""
    image = datasets.read_image(record.path, min_side=4 * SIDE)
    grey = np.asarray(image.convert("F").resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    local_mean = np.lib.stride_tricks.sliding_window_view(np.pad(grey, 1, mode="edge"), (3, 3)).mean((2, 3))
    texture = np.tanh((grey - local_mean) / 2)  # so that a few strong edges do not dominate
    colours = np.asarray(image.resize((24, 24), Image.Resampling.BOX)).reshape(3, 8, 3, 8, 3).mean((1, 3))
    signatures = np.zeros(8, SIGNATURE)
    bits = np.reshape(list_views(texture), (8, -1)) @ build_projections() > 0
    signatures["texture"] = np.packbits(bits, axis=1).view("<u2")
    signatures["colour"] = np.reshape(list_views(colours), (8, -1))
    signatures["detail"] = (abs(texture) > 0.2).mean()
    signatures["content"] = int.from_bytes(record.digest[:8], "little")
    original = parse_roboflow_original(record.path)
    signatures["original"] = hash_name(original) if original else 0
    signatures["domain"] = hash_name(record.domain) % 2**32
    corners = record.boxes.reshape(-1, 2, 2) / record.size - 0.5 if record.labels else np.zeros((1, 2, 2))
    for view in range(8):
        centres = corners.mean(1)
        signatures["objects"][view] = centres.mean(0), centres.std(0), np.ptp(corners, axis=1).mean(0)
        corners = corners[..., ::-1] * [1, -1]  # a quarter turn
        corners = corners[..., ::-1] if view == 3 else corners
    return signatures, np.reshape(list_views(grey - grey.mean()), (8, -1)) @ build_projections()[:, :64]


def sign_records(records: Sequence[Record]) -> tuple[np.ndarray, np.ndarray]:
    """Stack the results of `sign_record`. This decodes every image, which also finds the damaged ones."""
    signatures, thumbnails = np.zeros((len(records), 8), SIGNATURE), np.zeros((len(records), 8, 64), np.float32)
    progress_line = dg.ProgressLine("reading image")
    for index, result in enumerate(datasets.map_in_threads(sign_record, records, datasets.count_workers(), depth=64)):
        signatures[index], thumbnails[index] = result
        progress_line.update(index + 1, len(records))
    return signatures, thumbnails


def unpack_bits(signatures: np.ndarray) -> np.ndarray:
    return np.unpackbits(np.ascontiguousarray(signatures["texture"]).view(np.uint8), axis=-1)


def find_candidates(
    views: np.ndarray, known: np.ndarray, vectors: np.ndarray, known_vectors: np.ndarray
) -> Iterator[list[int]]:
    """Yield (index in `views` [n, 8], view, index in `known`) of the nearest images by vector that look alike."""
    table = torch.from_numpy(known_vectors).float()
    for start in range(0, len(views), 64):
        distances, view_indices = torch.cdist(torch.from_numpy(vectors[start : start + 64]).float(), table).min(1)
        others = distances.topk(min(CANDIDATE_COUNT, len(known)), largest=False).indices
        rows = torch.arange(len(others))[:, None].expand_as(others)
        triples = torch.stack([start + rows, view_indices[rows, others], others], dim=-1).flatten(0, 1).numpy()
        a, b = views[triples[:, 0], triples[:, 1]], known[triples[:, 2]]
        is_alike = (a["detail"] > 0.02) & (abs(a["colour"] - b["colour"]).max(-1) <= np.where(a["detail"] > 0.6, 5, 2))
        yield from triples[is_alike & ((unpack_bits(a) != unpack_bits(b)).mean(-1) <= MAX_TEXTURE_DISTANCE)].tolist()


def reduce_windows(planes: torch.Tensor, combine: Callable[..., torch.Tensor], padding: str) -> torch.Tensor:
    """Combine the window around each pixel of planes [C, H, W]. For few planes, torch's pooling is ten times slower."""
    planes = F.pad(planes, [WINDOW_SIDE // 2] * 4, padding)
    for dim in (1, 2):
        planes = reduce(combine, planes.unfold(dim, WINDOW_SIDE, 1).unbind(-1))
    return planes


def have_same_pixels(path: Path, view: int, other_path: Path) -> bool:
    """Whether no small region differs by more than encoding and resampling explain, which grows with its contrast."""
    arrays = [np.asarray(datasets.read_image(file, CONFIRMATION_SIDE)) for file in (path, other_path)]
    arrays[0] = list_views(arrays[0])[view]
    height, width, _ = np.minimum(arrays[0].shape, arrays[1].shape).tolist()
    size = datasets.scale_size((width, height), min(1, CONFIRMATION_SIDE / max(width, height)))
    resized = [Image.fromarray(array).resize(size, Image.Resampling.BILINEAR) for array in arrays]
    pair = torch.from_numpy(np.array(resized)).float()  # [2, H, W, 3]
    greys = pair @ torch.tensor([0.3, 0.59, 0.11])
    contrasts = reduce_windows(greys, torch.maximum, "replicate") - reduce_windows(greys, torch.minimum, "replicate")
    tolerance = 10 + 0.2 * contrasts.amin(0)

    def is_within(difference: torch.Tensor, limit: torch.Tensor) -> bool:
        return bool((reduce_windows(difference, torch.add, "constant").abs() / WINDOW_SIDE**2 <= limit).all())

    # JPEG stores colour more coarsely than brightness, so a single channel may differ by more.
    colour_difference = (pair[0] - pair[1]).permute(2, 0, 1)
    return is_within(greys[:1] - greys[1:], tolerance) and is_within(colour_difference, 2.5 * tolerance)


def have_same_objects(a: np.ndarray | np.void, b: np.ndarray | np.void) -> bool:
    """Format 3 stored no objects, which are then NaN and match any."""
    return not (abs(a["objects"] - b["objects"]) > MAX_OBJECT_DISTANCE).any()


def find_declared_copies(signatures: np.ndarray, known: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield index pairs of equal files, and of Roboflow's variants. Cameras of two domains may name files alike."""
    indices = defaultdict(list)
    for key, (index, signature) in itertools.product(("content", "original"), enumerate(known)):
        indices[key, signature[key]].append(index)
    for index, a in enumerate(signatures):
        for other in indices.get(("content", a["content"]), [])[:CANDIDATE_COUNT]:  # a sample of the bytes
            if (
                abs(a["colour"] - known[other]["colour"]).max() < 1e-3
                and (unpack_bits(a) != unpack_bits(known[other])).mean() < 0.02
            ):
                yield index, other
        for other in indices.get(("original", a["original"]), []) if a["original"] else []:
            if a["domain"] == known[other]["domain"] or (a["objects"].any() and have_same_objects(a, known[other])):
                yield index, other


def find_copies(records: list[Record]) -> list[tuple[Record, Record]]:
    views, thumbnails = sign_records(records)
    pairs = {(min(pair), max(pair)) for pair in find_declared_copies(views[:, 0], views[:, 0])}
    candidates = {}
    for index, view, other in find_candidates(views, views[:, 0], thumbnails, thumbnails[:, 0]):
        if index != other and (pair := (min(index, other), max(index, other))) not in pairs:
            candidates[pair] = records[index].path, view, records[other].path
    confirmed = datasets.map_in_threads(
        lambda args: have_same_pixels(*args), candidates.values(), datasets.count_workers()
    )
    pairs.update(itertools.compress(candidates, confirmed))
    return [(records[first], records[second]) for first, second in sorted(pairs) if first != second]


def add_signatures(checkpoint: dg.Json, train: list[Record], val: list[Record]) -> dg.Json:
    """Return the checkpoint with the signatures and paths of its own training and validation images."""
    packed = [torch.from_numpy(sign_records(records)[0][:, :1].copy().view(np.uint8)) for records in (train, val)]
    paths = [[str(record.path) for record in records] for records in (train, val)]
    added = {"seen": checkpoint["seen"] + packed, "seen_paths": checkpoint["seen_paths"] + paths}
    return checkpoint | added | {"has_own_signatures": True}


def drop_copies(records: list[Record], seen: Sequence[torch.Tensor], seen_paths: Sequence[list[str]]) -> list[Record]:
    """Drop the copies of the images in a checkpoint. The pixels confirm a copy, or else the stored objects do."""
    views = sign_records(records)[0]
    copies = set()
    for packed, paths in zip(seen, seen_paths, strict=True):
        stored = np.frombuffer(packed.numpy().tobytes(), SIGNATURE if packed.ndim == 2 else SIGNATURE.descr[:-2])
        known = np.zeros(len(stored), SIGNATURE)
        known["objects"] = np.nan
        known[list(stored.dtype.names or ())] = stored
        copies |= {index for index, _ in find_declared_copies(views[:, 0], known)}
        for weight in (0, 10 / MAX_OBJECT_DISTANCE) if len(known) else []:  # the objects rank a fixed camera's frames
            vectors = [
                np.concatenate([unpack_bits(x), weight * np.nan_to_num(x["objects"][..., 0, :])], -1)
                for x in (views, known)
            ]
            for index, view, other in find_candidates(views, known, *vectors):
                is_copy = index in copies or have_same_objects(views[index, view], known[other])
                has_image = paths and Path(paths[other]).is_file()
                if is_copy or (has_image and have_same_pixels(records[index].path, view, Path(paths[other]))):
                    copies.add(index)
    return [record for index, record in enumerate(records) if index not in copies]
