"""Finds the image that each annotation refers to."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from dg_common import InputError, fold_case

from ..formats.shapes import Annotation
from ..images import IMAGE_SUFFIXES

# Directories whose name says what kind of file they hold, not which images
KIND_NAMES = {"images", "image", "imgs", "img", "jpegimages", "labels", "label", "annotations", "annotation"}
SUFFIXES = re.compile("(" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")+$")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # which Label Studio adds

type Route = tuple[str, ...]


def parse_roboflow_original(path: Path) -> str | None:
    """Return the name of the photograph that a Roboflow image is a variant of, or None for another image."""
    original, separator, _ = path.stem.partition(".rf.")
    return original if separator else None


def get_image_key(name: str) -> str:
    """Return a key that is equal for names that differ in letter case, Unicode form, URL escapes or image suffixes."""
    return SUFFIXES.sub("", fold_case(unquote(name)))


class ImageIndex:
    """The images under `root`, by name."""

    def __init__(self, root: Path, paths: list[Path]) -> None:
        self.root = root
        self.by_key: dict[str, list[Path]] = defaultdict(list)
        self.by_route: dict[tuple[Route, str], list[Path]] = defaultdict(list)
        for path in paths:
            self.by_key[get_image_key(path.name)].append(path)
            self.by_route[self.get_route(path), get_image_key(path.name)].append(path)

    def get_route(self, path: Path) -> Route:
        """Return the directories from the root to a file, without those such as `images` and `labels`."""
        parts = path.parts[len(self.root.parts) : -1] if path.is_relative_to(self.root) else path.parts[:-1]
        return tuple(fold_case(part) for part in parts if part.lower() not in KIND_NAMES)

    def find_key(self, name: str) -> str | None:
        key = get_image_key(name)
        return next((key for key in (key, UPLOAD_PREFIX.sub("", key)) if key in self.by_key), None)

    def resolve_name(self, annotation: Annotation) -> Path:
        """Return the path that an annotation gives for its image: of several names, the first that an image has."""
        names = [re.sub(r"(?i)\\|%5c|%2f", "/", name.strip()) for name in annotation.names]
        known = [name for name in names if self.find_key(name.rsplit("/", 1)[-1])]
        name = re.sub(r"^.*\?d=|^\w+:/", "/", (known or names)[0])  # Label Studio's address, a URL or a drive
        directory = annotation.file.parent if annotation.file.is_relative_to(self.root) else self.root
        return Path(os.path.normpath(directory / name))

    def pair_annotations(self, annotations: Sequence[Annotation]) -> list[Path | None]:
        """Return each annotation's image, or None.

        The image is looked up in the directory that the annotation points to. Other directories are searched only if
        no annotation finds its image there. A directory that has its own annotations is not searched, nor is one that
        was the worse of two matches for another annotation of the same file.
        """
        paths = [self.resolve_name(annotation) for annotation in annotations]
        lookups = [(self.get_route(path), self.find_key(path.name) or "") for path in paths]
        direct_routes = {route for route, key in lookups if (route, key) in self.by_route}
        images = []
        rejected: dict[tuple[Route, str], set[Route]] = defaultdict(set)
        for annotation, path, (route, key) in zip(annotations, paths, lookups, strict=True):
            candidates = self.by_route.get((route, key), [])
            if route not in direct_routes:
                candidates = self.by_key.get(key, [])
                if path.is_relative_to(self.root):  # a path outside it is from another computer
                    candidates = [image for image in candidates if self.get_route(image) not in direct_routes]
            images.append(self.choose_image(candidates, path, annotation))
            rejected[route, annotation.file.stem] |= {self.get_route(path) for path in candidates if path != images[-1]}
        for index, (annotation, (route, _), image) in enumerate(zip(annotations, lookups, images, strict=True)):
            if image and route not in direct_routes and self.get_route(image) in rejected[route, annotation.file.stem]:
                images[index] = None
        return images

    def choose_image(self, candidates: list[Path], path: Path, annotation: Annotation) -> Path | None:
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        # A file such as instances_train.json means images/train or train_images, and so does a column of splits.
        names = [*self.get_route(path), annotation.file.stem, annotation.split, annotation.domain]
        hints = set(re.split(r"[\W_]", fold_case(" ".join(names)))) - {""}

        def compute_fit(image: Path) -> tuple[int, int, bool, bool]:
            words = re.split(r"[\W_]", " ".join(self.get_route(image)))
            nearness = len(Path(os.path.commonpath([image, annotation.file])).parts)
            return nearness, len(hints.intersection(words)), image.name == path.name, image.stem == path.name

        first, second = sorted(candidates, key=compute_fit, reverse=True)[:2]
        if compute_fit(first) == compute_fit(second):
            raise InputError(f"{annotation.location}: {path.name} could be {first} or {second}; remove or rename one")
        return first
