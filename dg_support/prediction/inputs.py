"""Turns paths, directories, PIL images, arrays and tensors into inputs of the predictor."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import datasets
import dg_common as dg

from ..images import IMAGE_SUFFIXES, VIDEO_ADVICE, VIDEO_SUFFIXES, filter_by_suffix, list_pages

type Source = str | os.PathLike[str] | Image.Image | Tensor | np.ndarray
type Pixels = Image.Image | Tensor  # RGB; a tensor is uint8 [3, H, W] on a GPU


class Input(NamedTuple):
    read: Callable[[], Pixels]  # called in a loader thread
    name: str | None = None
    domain: str = ""


def get_size(pixels: Pixels) -> tuple[int, int]:
    return pixels.size if isinstance(pixels, Image.Image) else (pixels.shape[2], pixels.shape[1])


def find_images(source: Path, warnings: datasets.Warnings) -> list[Path]:
    """Return the file, or the images under the directory. `warnings` names whatever else is there."""
    files = datasets.list_files(source, warnings) if source.is_dir() else [source]
    videos = filter_by_suffix(files, *VIDEO_SUFFIXES)
    paths = filter_by_suffix(files, *IMAGE_SUFFIXES) if source.is_dir() or videos else files
    advice = f". {VIDEO_ADVICE}" if videos else ""
    if not paths or not source.exists():
        raise dg.InputError(f"{videos[0] if videos else source}: there is no image here{advice}")
    if others := Counter(path.suffix or "no suffix" for path in set(files) - set(paths)):
        counts = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common())
        warnings["files that are not images, not used"].append(counts + advice)
    return paths


def iterate_file(path: Path, name: str) -> Iterator[Input]:
    """Yield an input for each page. Several pages are named NAME#1 and so on, and are decoded in one pass."""
    try:
        frames = [0]
        if path.suffix.lower() in (".tif", ".tiff", ".gif"):
            with datasets.open_image(path) as image:
                frames = list_pages(image)
        if frames == [0]:
            yield Input(partial(datasets.read_image, path), name)
            return
        with datasets.open_image(path) as image:
            for number, frame in enumerate(frames, 1):
                image.seek(frame)
                yield wrap_pixels(copy_pixels(image), f"{name}#{number}" if len(frames) > 1 else name)
    except dg.InputError as error:
        yield Input(partial(raise_error, error), name)


def raise_error(error: Exception) -> Pixels:
    raise error


def iterate_inputs(images: Source | Iterable[Source]) -> Iterator[Input]:
    """Each image in memory is copied before the next is requested, because a decoder may reuse its buffer."""
    is_single = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) < 4
    for source in [images] if is_single else images:  # type: ignore[union-attr]
        if isinstance(source, str | os.PathLike):
            warnings: datasets.Warnings = defaultdict(list)
            for path in find_images(dg.expand_path(source), warnings):
                yield from iterate_file(path, str(path))
            if unreadable := warnings.get(datasets.UNREADABLE_DIRECTORIES):
                raise dg.InputError(f"cannot read the directory {unreadable[0]}")
        else:
            yield wrap_pixels(copy_pixels(source))


def wrap_pixels(pixels: Pixels, name: str | None = None) -> Input:
    return Input(lambda: pixels, name)


def copy_pixels(source: object) -> Pixels:
    """Accept a PIL image, a tensor [3, H, W] or an array [H, W, 3], of bytes or of floats from 0 to 1."""
    if isinstance(source, Image.Image):
        return datasets.decode_image(source).copy()
    if not isinstance(source, Tensor | np.ndarray):
        raise TypeError(f"expected a path, a PIL image, an array or a tensor, got {type(source).__name__}")
    pixels = torch.from_numpy(source.copy()).movedim(-1, 0) if isinstance(source, np.ndarray) else source.detach()
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise ValueError(f"expected a tensor [3, H, W] or an array [H, W, 3], got the shape {list(source.shape)}")
    if pixels.is_floating_point() and (pixels - 0.5).abs().max() < 0.6:
        pixels = (pixels.float() * 255).round().clamp(0, 255).byte()
    if pixels.dtype != torch.uint8:
        raise ValueError(f"expected bytes or floats from 0 to 1, got {pixels.dtype} up to {pixels.float().max():g}")
    pixels = pixels.expand(3, -1, -1)
    return pixels.clone() if pixels.is_cuda else Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
