"""The paper's data sets and the demo, their splits, and the training batches. docs/data.md has the layouts.

python datasets.py --data gwhd --root DIR                 # what training would see, and its defects
python datasets.py --data DIR --target NAME --sheets OUT  # your own data, with a contact sheet of each domain
"""

from __future__ import annotations

import argparse
import atexit
import csv
import hashlib
import io
import itertools
import json
import math
import os
import re
import shutil
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
import zipfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import torch
from PIL import ExifTags, Image, ImageDraw, ImageFile, ImageStat, UnidentifiedImageError

import dg_common as dg
from dg_common import InputError

type Warnings = defaultdict[str, list[str]]  # defects that do not stop a run: the description -> each location
type RecordsBySplit = dict[str, list[Record]]  # "train", "val" and "test"

SPLIT_NAMES = ("train", "val", "test")
ANY_CLASS = "__ignore__"  # the label of a crowd region that applies to every class
VALIDATION_FRACTION = 0.1


# Records and splits


class Shape(NamedTuple):
    """One object, as a label file gives it."""

    name: str
    box: Sequence[float]  # x1 y1 x2 y2
    crowd: bool = False
    difficult: bool = False


@dataclass(slots=True, eq=False)
class Record:
    """One image and its objects."""

    path: Path
    domain: str
    size: tuple[int, int]  # width and height, after EXIF rotation
    digest: bytes  # equal for copies of a file
    scene: str  # the images of one scene stay on the same side of the validation split
    boxes: np.ndarray  # [n, 4]: pixel x1 y1 x2 y2
    labels: list[str]  # class names
    crowd: np.ndarray  # [n]: regions that are neither trained on nor scored
    difficult: np.ndarray  # [n]: those of them that are a single object

    def keep_objects(self, rows: list[int]) -> None:
        self.boxes = self.boxes[rows]
        self.labels = [self.labels[row] for row in rows]
        self.crowd = self.crowd[rows]
        self.difficult = self.difficult[rows]


@dataclass
class Splits:
    train: list[Record]
    val: list[Record]
    test: list[Record]
    classes: list[str]  # label k is classes[k - 1]
    root: Path
    warnings: Warnings = field(default_factory=lambda: defaultdict(list))
    all_records: list[Record] = field(default_factory=list)  # every image that was read, also those in no split
    unlabelled: dict[str, list[str]] = field(default_factory=dict)  # domain -> the classes that it does not label

    @property
    def domains(self) -> list[str]:
        """The sources."""
        return sorted({record.domain for record in self.train})

    @property
    def records(self) -> list[Record]:
        return self.train + self.val + self.test

    def as_dict(self) -> RecordsBySplit:
        return {"train": self.train, "val": self.val, "test": self.test}

    def get_name(self, record: Record) -> str:
        return record.path.relative_to(self.root).as_posix()

    def get_labelled_mask(self, domain: str) -> list[bool]:
        return [name not in self.unlabelled.get(domain, []) for name in self.classes]

    def compute_fingerprints(self) -> dict[str, str]:
        return {split: compute_fingerprint(records) for split, records in self.as_dict().items()}

    def format_summary(self, example_count: int | None = 3) -> str:
        """Return each defect with its count and some locations, and last the sizes of the splits."""
        lines = []
        for description, locations in self.warnings.items():
            distinct = list(dict.fromkeys(locations))
            shown = distinct if description.endswith("not used") else distinct[:example_count]
            lines += [f"{description}: {len(locations)}", *(f"  {location}" for location in shown)]
            if len(shown) < len(distinct):
                lines.append(f"  and {len(distinct) - len(shown)} more (datasets.py --all names them)")
        sources = self.train + self.val
        if empty_count := sum(not record.labels for record in sources):
            lines.append(
                f"{empty_count} of {len(sources)} source images have no box, and are learnt as background. "
                "If they are only unlabelled, leave them out with --skip-empty."
            )
        sizes = ", ".join(f"{len(records)} {split}" for split, records in self.as_dict().items())
        box_count = sum(int((~record.crowd).sum()) for record in self.records)
        lines.append(
            f"images: {sizes}; boxes: {box_count}; source domains: {len(self.domains)}; classes: {len(self.classes)}"
        )
        return "\n".join(lines)


def group_by_domain(records: Iterable[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.domain].append(record)
    return dict(sorted(groups.items()))


def count_classes(records: Iterable[Record]) -> Counter[str]:
    """Count the boxes of each class, without crowd regions."""
    return Counter(label for record in records for label in itertools.compress(record.labels, ~record.crowd))


def compute_fingerprint(records: Iterable[Record]) -> str:
    """Return a SHA-256 that is equal for equal images and annotations, in any directory."""
    digest = hashlib.sha256()
    for record in records:
        digest.update(repr((record.domain, record.labels)).encode())
        digest.update(record.digest + record.boxes.tobytes() + record.crowd.tobytes())
    return digest.hexdigest()


def compute_file_digest(path: Path, algorithm: str = "sha256") -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).digest()


def build_record(
    path: Path, domain: str, shapes: Sequence[Shape], location: str, warnings: Warnings, fractions: bool = False
) -> Record:
    """Read the image's header, and check and clip its boxes. With `fractions`, they are relative to the image."""
    with open_image(path) as image:
        size = get_upright_size(image)
        if get_orientation(image) in TRANSPOSITIONS:
            warnings["images rotated by their EXIF tag (check the boxes with datasets.py --sheets)"].append(str(path))
    with path.open("rb") as file:  # a sample of the bytes; only files that agree in it are compared completely
        length = file.seek(0, os.SEEK_END)
        file.seek(length // 2)
        digest = hashlib.sha256(b"%d " % length + file.read(4096)).digest()

    boxes = np.array([shape.box for shape in shapes], dtype=np.float64).reshape(len(shapes), 4)
    if fractions:
        boxes = boxes * (size * 2)
    for is_wrong, cause in [
        (~np.isfinite(boxes), "is not finite"),
        (boxes[:, 2:] < boxes[:, :2], "has a negative size"),
    ]:
        if is_wrong.any():
            row = int(is_wrong.any(1).argmax())
            raise InputError(f"{location}: box {row + 1}, {boxes[row].tolist()} as x1 y1 x2 y2, {cause}")
    clipped = boxes.clip(0, size * 2).astype(np.float32)
    labels = [sys.intern(shape.name) for shape in shapes]
    difficult = np.array([shape.difficult for shape in shapes], dtype=bool)
    crowd = np.array([shape.crowd for shape in shapes], dtype=bool) | difficult
    has_area = (clipped[:, 2:] - clipped[:, :2]).min(1) > 0.01
    defects = {
        "boxes clipped": has_area & (abs(clipped - boxes) > 0.01).any(1),
        "empty boxes dropped": ~has_area,
        "crowd, difficult or ignore regions, neither trained on nor scored": has_area & crowd,
    }
    for description, mask in defects.items():
        if mask.any():
            warnings[description] += [location] * int(mask.sum())
    record = Record(path, domain, size, digest, path.stem, clipped, labels, crowd, difficult)
    record.keep_objects(np.flatnonzero(has_area).tolist())
    return record


def load_splits(
    data: str, root: str | Path | None = None, sources: str | None = None, target: str | None = None
) -> Splits:
    """Read the demo or one of the paper's sets. The arguments are the flags of the same names."""
    warnings: Warnings = defaultdict(list)
    if data == "demo":
        directory, records = draw_demo()
        by_split: RecordsBySplit = {"train": [replace(record) for record in records], "val": [], "test": []}
        by_split, classes = select_domains(by_split, sources, target or "fog", warnings), list(DEMO_CLASSES)
    elif data == "gwhd":
        directory = dg.expand_path(root) if root else download_gwhd()
        by_split, classes = select_domains(read_gwhd(directory, warnings), sources, target, warnings), ["wheat_head"]
    elif not root:
        raise InputError(f"--data {data} needs --root, the directory that you unpacked the downloads in")
    elif data == "urpc":
        directory = dg.expand_path(root)
        by_split, classes = select_domains(read_urpc(directory, warnings), sources, target, warnings), URPC_CLASSES
    else:
        directory = dg.expand_path(root)
        by_split, classes = read_driving(directory, sources, target, warnings), DRIVING_CLASSES
    splits = Splits(by_split["train"], by_split["val"], by_split["test"], classes, directory, warnings)
    splits.all_records = splits.records
    # Only equal bytes count here, because a frame and its foggy or restyled version are meant to look alike.
    remove_leaks(splits, find_equal_files(splits.records, warnings))
    if not splits.val:
        hold_out_scenes(splits, choose_scenes_by_hash(splits.train))
    return splits


def parse_domain_names(flag: str, text: str | None, known: list[str]) -> list[str]:
    """Return the domains that a flag names, in any letter case."""
    if text in known:
        return [str(text)]
    spellings = {dg.fold_case(name): name for name in known}
    names = [name.strip() for name in (text or "").split(",") if name.strip()]
    for name in names:
        if dg.fold_case(name) not in spellings:
            raise InputError(f"{flag} {name}: no such domain; the choices are {', '.join(known)}")
    return sorted({spellings[dg.fold_case(name)] for name in names})


def select_domains(
    by_split: RecordsBySplit, sources: str | None, target: str | None, warnings: Warnings
) -> RecordsBySplit:
    """Make all images of the target the test split, and keep only the sources in training."""
    records = by_split["train"] + by_split["test"] + by_split["val"]
    domains = sorted({record.domain for record in records})
    if target == "test" and target not in domains and by_split["test"]:
        target = None  # the data set's own test split
    targets = parse_domain_names("--target", target, domains)
    training_domains = {record.domain for record in by_split["train"]}
    chosen = set(parse_domain_names("--sources", sources, [name for name in domains if name not in targets]))
    chosen = chosen or training_domains.difference(targets)
    promoted = chosen - training_domains  # held-out domains that --sources names
    excluded = (training_domains - chosen).union(targets, promoted)
    train = [record for record in by_split["train"] if record.domain in chosen]
    train += [record for record in records if record.domain in promoted]
    val = [record for record in by_split["val"] if record.domain not in excluded]
    test = [record for record in by_split["test"] if record.domain not in promoted]
    if targets:
        if unused := [str(record.path) for record in test if record.domain not in targets]:
            warnings["test images of other domains than the target, left out"] += unused
        test = [record for record in records if record.domain in targets]
    return {"train": train, "val": val, "test": test}


def find_equal_files(records: list[Record], warnings: Warnings) -> list[tuple[Record, Record]]:
    """Return pairs of files with equal bytes. Where files agree only in the sample, `digest` is made exact."""
    sample_counts = Counter(record.digest for record in records)
    first_digests: dict[bytes, bytes] = {}
    originals: dict[bytes, Record] = {}
    pairs = []
    for record in records:
        if sample_counts[record.digest] > 1:
            digest = compute_file_digest(record.path)
            if digest != first_digests.setdefault(record.digest, digest):
                record.digest = digest
            original = originals.setdefault(digest, record)
            if original is not record:
                warnings["copies of another file"].append(f"{record.path} = {original.path}")
                pairs.append((record, original))
    return pairs


def remove_leaks(splits: Splits, copies: list[tuple[Record, Record]]) -> None:
    """Keep each group of copies only in its last split, and give it one scene, so that validation takes it whole."""
    groups: dict[Record, list[Record]] = {}
    for first, second in copies:
        merged = list(dict.fromkeys(groups.get(first, [first]) + groups.get(second, [second])))
        groups |= dict.fromkeys(merged, merged)
    scenes = {record.scene: group[0].scene for record, group in groups.items()}
    for record in splits.records:
        record.scene = scenes.get(record.scene, record.scene)
    by_split = splits.as_dict()
    for split, later_split in [("val", "test"), ("train", "test"), ("train", "val")]:
        later = set(by_split[later_split])
        leaks = {record: copy for record in by_split[split] for copy in groups.get(record, []) if copy in later}
        for record, copy in leaks.items():
            description = f"{split} images that are in {later_split} too, not used"
            splits.warnings[description].append(f"{record.path} = {copy.path}")
        by_split[split][:] = [record for record in by_split[split] if record not in leaks]


def count_validation_scenes(scene_count: int) -> int:
    return min(scene_count - 1, math.ceil(VALIDATION_FRACTION * scene_count))


def choose_scenes_by_hash(train: list[Record]) -> set[str]:
    """Return a tenth of each source's scenes, the same for every seed."""
    chosen: set[str] = set()
    for records in group_by_domain(train).values():
        scenes = {record.scene for record in records}
        ranked = sorted(scenes, key=lambda scene: hashlib.sha256(os.fsencode(scene)).digest())
        chosen.update(ranked[: count_validation_scenes(len(ranked))])
    return chosen


def hold_out_scenes(splits: Splits, scenes: set[str]) -> None:
    splits.val = [record for record in splits.train if record.scene in scenes]
    splits.train = [record for record in splits.train if record.scene not in scenes]


# Starting and resuming a run on the splits

MAX_CHANGED_FRACTION = 0.01  # of the images, on a resume; one image may always change


def check_training_data(config: dg.Config, splits: Splits) -> tuple[dg.Config, Splits]:
    """Refuse a run that cannot work, before anything is written. A resumed run gets its original splits."""
    if config.resume:
        splits = restore_splits(Path(config.out or ""), splits)
    elif config.out and dg.get_rank() == 0:
        dg.check_directory_empty(Path(config.out))
    dg.log_message(splits.format_summary())
    for split in ("train", "val"):
        if not count_classes(splits.as_dict()[split]):
            raise InputError(f"{splits.root}: too little data, since the {split} split has no box")
    if config.method != "baseline" and len(splits.domains) == 1:
        cause = f"{splits.domains[0]} is the only source domain and DG needs two"
        if "method" in config.given:
            raise InputError(f"{cause}; use --method baseline")
        dg.log_message(f"{cause}, so this trains the baseline.")
        config = replace(config, method="baseline")
    return replace(config, flip=config.flip is not False), splits


def describe_run(config: dg.Config, splits: Splits) -> dg.Json:
    """Return the contents of config.json."""
    return {
        "format": dg.FORMAT,
        "script": config.script,
        "model": config.model,
        "settings": config.get_settings(),
        "given": sorted(config.given),
        "derived": list(config.derived),
        "fine_tunes": config.fine_tunes,
        "classes": splits.classes,
        "domains": splits.domains,
        "torch": str(torch.__version__),
        "data": splits.compute_fingerprints(),
        "processes": dg.get_world_size(),
    }


def compute_record_digests(record: Record) -> list[str]:
    """Return the shortened SHA-256 of the image and of its annotation."""
    annotation = repr((record.domain, record.labels)).encode() + record.boxes.tobytes() + record.crowd.tobytes()
    return [record.digest[:6].hex(), hashlib.sha256(annotation).hexdigest()[:12]]


def open_run_directory(config: dg.Config, splits: Splits) -> Any:
    """Return a context with the run's locked directory, which holds config.json and images.json."""
    manifest = {
        split: {splits.get_name(record): compute_record_digests(record) for record in records}
        for split, records in splits.as_dict().items()
    }
    return dg.open_run_directory(config, describe_run(config, splits), manifest, get_data_directory(config, splits))


def get_data_directory(config: dg.Config, splits: Splits) -> Path | None:
    """Return the directory that is never written to. A label file does not make the working directory one."""
    return None if Path(config.data).is_file() and Path.cwd().is_relative_to(splits.root) else splits.root


def restore_splits(directory: Path, splits: Splits) -> Splits:
    """Put each image in the split that it had, or refuse data that has changed by more than a few images."""
    metadata = dg.read_run_metadata(directory)
    if metadata["processes"] != dg.get_world_size():
        raise InputError(f"{directory} was started with {metadata['processes']} process(es); resume with as many")
    if (directory / "best.pt").exists() and not (directory / "last.pt").exists():
        raise InputError(f"{directory} has a best.pt but no last.pt to continue from; give a new --out")
    is_same = set(splits.classes) <= set(metadata["classes"])
    splits = replace(splits, classes=metadata["classes"])
    if not (directory / "images.json").exists():
        dg.log_message(f"{directory} records no splits. It continues from its weights and step, on today's splits.")
    elif splits.compute_fingerprints() != metadata["data"]:
        manifest = dg.read_json(directory / "images.json")
        saved = {name: digests for entries in manifest.values() for name, digests in entries.items()}
        records = {splits.get_name(record): record for record in splits.all_records}
        current = {name: compute_record_digests(records[name]) for name in saved if name in records}
        changed = [name for name in saved if current.get(name) != saved[name]]
        is_same &= all(saved[name][1] == digests[1] for name, digests in current.items())
        is_same &= len(changed) <= max(1, MAX_CHANGED_FRACTION * len(saved))
        if changed:
            splits.warnings["images replaced or removed since the run began"] += changed
        if added := {splits.get_name(record) for record in splits.train} - saved.keys():
            splits.warnings["images added since the run began, left out"] += sorted(added)
        train, val, test = ([records[name] for name in manifest[split] if name in records] for split in SPLIT_NAMES)
        splits = replace(splits, train=train, val=val, test=test)
    if not is_same or splits.domains != metadata["domains"]:
        raise InputError(
            f"{splits.root}: the images or annotations differ from those that {directory} began on. "
            f"To continue from its weights, start a new run with --weights {directory / 'last.pt'}"
        )
    return splits


# Files and images

# What operating systems and network drives leave among the user's files
HIDDEN_NAME = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|[@#](recycle|(recently-)?snapshot|__thumb)|\$RECYCLE.BIN|lost\+found"
    r"|System Volume Information",
    re.IGNORECASE,
)
UNREADABLE_DIRECTORIES = "unreadable directories, not used"
TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def list_files(directory: Path, warnings: Warnings) -> list[Path]:
    """Return the files under a directory, each once and sorted, without hidden ones and our own output."""

    def record_error(error: OSError) -> None:
        warnings[UNREADABLE_DIRECTORIES].append(f"{error.filename} ({error.strerror})")

    paths = []
    visited = set(directory.resolve().parents)
    for parent, directories, names in os.walk(directory, onerror=record_error, followlinks=True):
        resolved = Path(parent).resolve()
        is_output = ".lock" in names and not {"images.json", "ground_truth.json", "counts.csv"}.isdisjoint(names)
        is_output |= {"detections.json", "annotations.coco.json", "counts.csv"}.issubset(names)
        if resolved in visited or is_output:
            warnings["output directories and repeated links, not used"].append(parent)
            directories.clear()
            continue
        visited.add(resolved)
        for name in filter(HIDDEN_NAME.fullmatch, directories):
            warnings["hidden directories, not used"].append(os.path.join(parent, name))
        directories[:] = itertools.filterfalse(HIDDEN_NAME.fullmatch, directories)
        directories.sort(key=lambda name: (Path(parent, name).is_symlink(), name))  # a directory before links to it
        paths += [os.path.join(parent, name) for name in names if not HIDDEN_NAME.fullmatch(name)]
    return [Path(path) for path in sorted(paths)]


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Read an image's header. Any error while it is open, also in decoding, becomes an InputError with its path."""
    # From a file object, because Pillow scrambles a rotated TIFF that it maps from a path.
    with dg.name_errors(f"{path}: cannot read the image"), path.open("rb") as file:
        try:
            with Image.open(file) as image:
                check_pixel_count(image)
                yield image
        except Image.DecompressionBombError as error:
            raise ValueError(f"{error} Cut it into tiles, or raise PIL.Image.MAX_IMAGE_PIXELS") from error
        except UnidentifiedImageError as error:
            if dg.has_support():
                dg.import_support("images", "this image").check_tiff_header(file)
            raise ValueError("it is damaged, or in a format that Pillow lacks; save it as JPEG or PNG") from error
        except (EOFError, RuntimeError) as error:
            raise ValueError(f"it is damaged ({error})") from error
        except MemoryError as error:
            raise ValueError("it does not fit in memory; cut it into tiles") from error


def check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > dg.MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over {dg.MAX_PIXELS:,} pixels. Cut it into tiles")


def get_orientation(image: Image.Image) -> int:
    """Return the header's EXIF orientation. A PNG's own getexif would decode it, and find a tag after the pixels."""
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    is_sideways = get_orientation(image) in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow rotates a TIFF itself
    return (image.height, image.width) if is_sideways else image.size


def decode_image(image: Image.Image) -> Image.Image:
    """Return the upright image in 8-bit RGB. Fully transparent pixels take the mean colour of the others."""
    check_pixel_count(image)
    transposition = None if image.format == "TIFF" else TRANSPOSITIONS.get(get_orientation(image))
    is_deep_colour = any(re.search("RGB[AX]?;16[BLN]", str(tile.args)) for tile in getattr(image, "tile", []))
    if is_deep_colour or image.mode.startswith(("I", "F")):
        image = dg.import_support("images", "a 16-bit image").convert_to_eight_bits(image)
    elif image.format == "TIFF" and dg.has_support():
        dg.import_support("images", "a TIFF image").check_tiff_layout(image)
    try:
        image.load()
    except OSError:
        if image.format != "JPEG" or not dg.has_support():
            raise
        image = dg.import_support("images", "a truncated JPEG").decode_unterminated_jpeg(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        visible = image.getchannel("A").point(lambda alpha: 255 * (alpha > 0))
        mean = ImageStat.Stat(image, visible).mean if visible.getbbox() else [0]
        image = Image.composite(image, Image.new("RGBA", image.size, tuple(map(round, (mean * 3)[:3]))), visible)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if transposition is None else image.transpose(transposition)


def read_image(path: Path, min_side: int | None = None) -> Image.Image:
    """With `min_side`, a JPEG may be decoded at a reduced size whose sides are at least that, which is faster."""
    with open_image(path) as image:
        if min_side:
            image.draft("RGB", (min_side, min_side))
        return decode_image(image)


def scale_size(size: tuple[int, int], scale: float) -> tuple[int, int]:
    return max(1, int(size[0] * scale + 1e-6)), max(1, int(size[1] * scale + 1e-6))


# GWHD (Table 3): each acquisition session is a domain, and the official splits share none

GWHD_URL = "https://zenodo.org/records/5092309/files/gwhd_2021.zip"
GWHD_SIZE = 10_215_190_132
GWHD_MD5 = "22b4b542c9ae7e056d7fcdeae9ecaed5"
USER_AGENT = f"dg-detection/{dg.__version__} (+https://arxiv.org/abs/2203.05294)"  # in the form that Zenodo asks for
RETRY_DELAYS = (1, 4, 15, 60)  # seconds; an attempt that receives new bytes resets the count
LAYOUTS = {
    "gwhd": "images/ beside competition_{train,val,test}.csv or official_{train,val,test}.csv",
    "urpc": "train2017/ and val2017/, with some of type1/ to type7/ and of val_type1/ to val_type8/",
    "acdc": "rgb_anon/ and gt_detection/instancesonly_{train,val}_gt_detection.json",
    "bdd10k": "10k/{train,val}/ and ins_seg_{train,val}.json",
    "cityscapes": "leftImg8bit/{train,val}/CITY/ and gtFine/{train,val}/CITY/",
    "idd": "leftImg8bit/{train,val}/DRIVE_NUMBER/ and gtFine/{train,val}/DRIVE_NUMBER/",
    "bdd100k": "100k/{train,val}/, and det_{train,val}.json, bdd100k_labels_images_{train,val}.json or a JSON an image",
    "foggy": "leftImg8bit_foggy/{train,val}/CITY/ and Cityscapes' gtFine/",
}
# WILDS numbers the sessions in this order.
SESSIONS = {"Arvalis": 12, "ETHZ": 1, "Inrae": 1, "NMBU": 2, "Rres": 1, "ULiège-GxABT": 1, "Utokyo": 3, "Ukyoto": 1}
SESSIONS |= {"NAU": 3, "ARC": 1, "UQ": 11, "Terraref": 2, "KSU": 4, "CIMMYT": 3, "Usask": 1}
WILDS_DOMAINS = [f"{site}_{session}" for site, count in SESSIONS.items() for session in range(1, count + 1)]
# Three rows name the image of another domain: (the domain, the name in the row) -> the correct name
CORRECTED_NAMES = {
    ("Arvalis_10", "1961bcf453d5b2206c428c1c14fe55d1f26f3c655db0a2b6a83094476e8edb5b.png"): (
        "b588e1b55fbf8c4c6af08886013c0c36b70dd617fb1a5070829295a5c3ab31a8.png"
    ),
    ("Arvalis_10", "d88963636d49127bda0597ef73f1703e92d6f111caefc44902d5932b8cd3fa94.png"): (
        "8cc5870f73527da07937acc806002e1272e6200095c656ca326a680a90fab507.png"
    ),
    ("CIMMYT_1", "da9846512ff19b8cd7278c8c973f75d36de8c4eb4e593b8285f6821aae1f4203.png"): (
        "094dcc9098204e6f751504515f3b0a7b5f5ad500a8bd2ec10124ed3d4fdbb6ed.png"
    ),
}


class LabelEntry(NamedTuple):
    """What a label file of the paper's sets says about one image."""

    key: str  # identifies the image
    domain: str
    shapes: list[Shape]
    location: str


def make_layout_error(root: Path, name: str) -> InputError:
    return InputError(f"{root}: {name} is not here. Expected, at any depth and once: {LAYOUTS[name]}")


def check_missing_images(root: Path, missing: list[str], found_count: int, warnings: Warnings) -> None:
    """A few missing images are a known defect of the downloads; many indicate a wrong directory."""
    if len(missing) > max(10, found_count // 20) or not found_count:
        example = f", such as {missing[0]}" if missing else ""
        raise InputError(f"{root}: {found_count} annotations have an image and {len(missing)} have none{example}")
    if missing:
        warnings["missing images skipped"] += missing


def build_records(root: Path, entries: list[LabelEntry], images: dict[str, Path], warnings: Warnings) -> list[Record]:
    """Return a record for each entry whose key is in `images`."""
    missing = [f"{entry.location}: {entry.key}" for entry in entries if entry.key not in images]
    check_missing_images(root, missing, len(entries) - len(missing), warnings)
    found = [entry for entry in entries if entry.key in images]
    return [build_record(images[key], domain, shapes, location, warnings) for key, domain, shapes, location in found]


def read_gwhd(root: Path, warnings: Warnings) -> RecordsBySplit:
    files = list_files(root, defaultdict(list))
    tables = [path for path in files if path.name in ("competition_train.csv", "official_train.csv")]
    if len(tables) != 1:
        raise make_layout_error(root, "gwhd")
    images = {path.name: path for path in files if path.parent == tables[0].parent / "images"}
    by_split = {}
    for split in SPLIT_NAMES:
        table = tables[0].with_name(tables[0].name.replace("train", split))
        entries = []
        for line, row in enumerate(csv.DictReader(io.StringIO(dg.read_text(table))), 2):
            location = f"{table}, line {line}"
            with dg.name_errors(location):
                name, domain = row["image_name"], row["domain"]
                if table.name.startswith("official") and domain.isdigit():
                    domain = WILDS_DOMAINS[int(domain)]
                boxes = np.array(row["BoxesString"].replace("no_box", "").replace(";", " ").split(), float)
                shapes = [Shape("wheat_head", box) for box in boxes.reshape(-1, 4).tolist()]
            if (domain, name) in CORRECTED_NAMES:
                warnings["rows that name the wrong image, corrected"].append(location)
            entries.append(LabelEntry(CORRECTED_NAMES.get((domain, name), name), domain, shapes, location))
        by_split[split] = build_records(root, entries, images, warnings)
    return by_split


def download_gwhd() -> Path:
    """Download, verify and unpack GWHD into the cache. The directory exists only after all of that has succeeded."""
    directory = dg.expand_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dg-detection" / "gwhd_2021"
    if directory.exists():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    archive, staging = directory.with_suffix(".zip.part"), directory.with_suffix(".unpacking")
    lock = filelock.FileLock(directory.with_suffix(".lock"))
    try:
        held_lock = lock.acquire(timeout=0)
    except filelock.Timeout:
        print(f"Waiting for another process that is downloading to {directory}", file=sys.stderr, flush=True)
        held_lock = lock.acquire()
    with held_lock:
        if directory.exists():
            return directory
        shutil.rmtree(staging, ignore_errors=True)
        archive.touch()
        try:
            download_archive(archive)
        except InputError as error:
            raise InputError(f"{error}. Or unpack {GWHD_URL} yourself, and give its directory as --root") from error
        with zipfile.ZipFile(archive) as contents:
            contents.extractall(staging)
        staging.rename(directory)
        archive.unlink()
    return directory


def download_archive(archive: Path) -> None:
    required_size = 2.1 * GWHD_SIZE - archive.stat().st_size
    free_size = shutil.disk_usage(archive.parent).free
    if free_size < required_size:
        raise InputError(f"{archive.parent}: needs {required_size / 1e9:.1f} GB, has {free_size / 1e9:.1f} GB free")
    print(f"Downloading GWHD 2021 (CC BY 4.0), {GWHD_SIZE / 1e9:.1f} GB, to {archive.parent}", file=sys.stderr)
    failure_count, max_size = 0, archive.stat().st_size
    while archive.stat().st_size < GWHD_SIZE:
        try:
            download_remainder(archive)
        except (OSError, HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429):
                raise InputError(f"the server refused the download ({error}), and a retry will not help") from error
            if archive.stat().st_size > max_size:
                failure_count, max_size = 0, archive.stat().st_size
            if failure_count == len(RETRY_DELAYS):
                raise InputError(f"the download stopped ({error}). Run again to continue it") from error
            print(f"\n{error}; retrying in {RETRY_DELAYS[failure_count]} s", file=sys.stderr)
            time.sleep(RETRY_DELAYS[failure_count])
            failure_count += 1
    if (md5 := compute_file_digest(archive, "md5").hex()) != GWHD_MD5:
        archive.unlink()
        raise InputError(f"expected the checksum {GWHD_MD5}, got {md5}; the download was deleted. Run again")


def download_remainder(archive: Path) -> None:
    headers = {"Range": f"bytes={archive.stat().st_size}-", "User-Agent": USER_AGENT}
    with urllib.request.urlopen(urllib.request.Request(GWHD_URL, headers=headers), timeout=60) as response:
        if response.headers.get_content_type() == "text/html":
            raise OSError("expected a ZIP file, received a web page")
        with archive.open("ab" if response.status == 206 else "wb") as file:
            while chunk := response.read(2**23):
                file.write(chunk)
                print(f"\r{file.tell() / GWHD_SIZE:.0%}", end=" ", file=sys.stderr, flush=True)
    if archive.stat().st_size < GWHD_SIZE:
        raise OSError(f"expected {GWHD_SIZE} bytes, received {archive.stat().st_size}")


# Driving (Tables 2 and 6): each data set is a domain. Sources give their training set, the target its validation set.

DRIVING_SETS = ["acdc", "bdd10k", "cityscapes", "idd", "bdd100k", "foggy"]  # the first four are Table 2's
DRIVING_CLASSES = ["person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"]
BDD_ALIASES = {"pedestrian": "person", "motor": "motorcycle", "bike": "bicycle", "caravan": "car", "van": "car"}
BDD_IGNORED = {"other person": "person", "other vehicle": "car", "trailer": "truck"}
NO_BOX = (0.0, 0.0, 0.0, 0.0)  # of an object that is named but not drawn


def read_driving(root: Path, sources: str | None, target: str | None, warnings: Warnings) -> RecordsBySplit:
    if not target:
        raise InputError(f"--data driving needs --target, one of {', '.join(DRIVING_SETS)}")
    targets = parse_domain_names("--target", target, DRIVING_SETS)
    names = parse_domain_names("--sources", sources, DRIVING_SETS)
    names = names or [name for name in DRIVING_SETS[:4] if name not in targets]
    files = list_files(root, defaultdict(list))

    def read_set(name: str, split: str) -> list[Record]:
        read = {"acdc": read_acdc, "bdd10k": read_bdd, "bdd100k": read_bdd}.get(name, read_cityscapes)
        entries, images = read(files, name, split)
        if not entries or not images:
            raise make_layout_error(root, name)
        if unannotated := images.keys() - {entry.key for entry in entries}:
            warnings["images without annotation skipped"] += [str(images[key]) for key in sorted(unannotated)]
        keys = {path: key for key, path in images.items()}
        records = []
        for record in build_records(root, entries, images, warnings):
            record.scene = keys[record.path]  # a frame and its foggy version share it
            if name.startswith("bdd") and record.size == (720, 1280):  # six such frames have no instance labels
                warnings["portrait frames skipped"].append(str(record.path))
            else:
                records.append(record)
        return records

    train = [record for name in names for record in read_set(name, "train")]
    return {"train": train, "val": [], "test": [record for name in targets for record in read_set(name, "val")]}


def filter_by_directory(files: list[Path], pattern: str) -> list[Path]:
    """Return the files whose directories end with `pattern`, in which * is any one name."""
    expression = re.compile(f"/{pattern.replace('*', '[^/]+')}/[^/]+$")
    return [path for path in files if expression.search(path.as_posix())]


def find_first_file(files: list[Path], *names: str) -> list[Path]:
    return [path for name in names for path in files if path.name == name][:1]


def compute_extent(points: Any) -> Sequence[float]:
    """Return the box around points [n, 2]."""
    array = np.array(points, dtype=np.float64).reshape(len(points), 2)
    return [*array.min(0).tolist(), *array.max(0).tolist()] if len(array) else NO_BOX


def read_acdc(files: list[Path], name: str, split: str) -> tuple[list[LabelEntry], dict[str, Path]]:
    entries = {}
    for path in find_first_file(files, f"instancesonly_{split}_gt_detection.json"):
        coco = dg.read_json(path)
        with dg.name_errors(path):
            classes = {category["id"]: category["name"] for category in coco["categories"]}
            for image in coco["images"]:
                entries[image["id"]] = LabelEntry(
                    Path(image["file_name"]).stem, name, [], f"{path}, image {image['id']}"
                )
            for entry in coco["annotations"]:
                x, y, width, height = entry["bbox"]
                label = classes[entry["category_id"]]
                dg.check_choice(f"{path}: the class", label, DRIVING_CLASSES)
                entries[entry["image_id"]].shapes.append(
                    Shape(label, (x, y, x + width, y + height), bool(entry.get("iscrowd")))
                )
    return list(entries.values()), {path.stem: path for path in filter_by_directory(files, f"rgb_anon/*/{split}/*")}


def read_cityscapes(files: list[Path], name: str, split: str) -> tuple[list[LabelEntry], dict[str, Path]]:
    """Also reads Foggy Cityscapes, and IDD, which has numbered drives in place of cities."""

    def find_frames(top: str, suffix: str) -> dict[str, Path]:
        paths = [path for path in filter_by_directory(files, f"{top}/{split}/*") if path.stem.endswith(suffix)]
        paths = [path for path in paths if path.parent.name.isdigit() == (name == "idd")]
        return {f"{path.parent.name}/{path.stem.removesuffix(suffix)}": path for path in paths}  # IDD repeats its ids

    entries = []
    for frame, path in find_frames("gtFine", "_gtFine_polygons").items():
        shapes = []
        with dg.name_errors(path):
            for entry in dg.read_json(path)["objects"]:
                label = entry["label"].removesuffix("group")
                if label in DRIVING_CLASSES and not entry.get("deleted"):
                    box = compute_extent(entry["polygon"]) if len(entry["polygon"]) > 2 else NO_BOX
                    shapes.append(Shape(label, box, crowd=label != entry["label"]))
        entries.append(LabelEntry(frame, name, shapes, str(path)))
    if name == "foggy":
        return entries, find_frames("leftImg8bit_foggy", "_leftImg8bit_foggy_beta_0.02")
    return entries, find_frames("leftImg8bit", "_leftImg8bit")


def read_bdd(files: list[Path], name: str, split: str) -> tuple[list[LabelEntry], dict[str, Path]]:
    split_files = filter_by_directory(files, f"{name.removeprefix('bdd')}/{split}")
    if name == "bdd10k":  # the RLE files have the same names as the polygon files
        paths = find_first_file([path for path in files if path.parent.name != "rles"], f"ins_seg_{split}.json")
    else:
        paths = find_first_file(files, f"det_{split}.json", f"bdd100k_labels_images_{split}.json")
        paths = paths or [path for path in split_files if path.suffix == ".json"]
    entries = []
    for path in paths:
        frames = dg.read_json(path, lambda entry: parse_bdd_label(entry, prefer_polygons=name == "bdd10k"))
        with dg.name_errors(path):
            if isinstance(frames, dict) and "name" in frames:  # the release with a file per image
                frames = [{"name": frames["name"], "labels": frames["frames"][0]["objects"]}]
            for frame in frames["frames"] if isinstance(frames, dict) else frames:
                shapes = [Shape._make(shape) for shape in frame.get("labels") or [] if shape]
                entries.append(
                    LabelEntry(frame["name"].removesuffix(".jpg"), name, shapes, f"{path}, frame {frame['name']}")
                )
    return entries, {path.stem: path for path in split_files if path.suffix == ".jpg"}


def parse_bdd_label(entry: dg.Json, prefer_polygons: bool) -> dg.Json | Shape | None:
    """A JSON hook that converts each label as it is parsed, so that a 1 GB file needs little memory."""
    if "category" not in entry:
        return entry
    category = entry["category"]
    name = BDD_ALIASES.get(category) or BDD_IGNORED.get(category, category)
    if name not in DRIVING_CLASSES:
        return None
    corners, parts = entry.get("box2d"), entry.get("poly2d")
    if corners and not (prefer_polygons and parts):
        box: Sequence[float] = (corners["x1"], corners["y1"], corners["x2"] + 1, corners["y2"] + 1)  # inclusive edges
    else:
        box = compute_extent([point for part in parts or [] for point in sample_outline(part)])
    flags = entry.get("attributes") or {}
    crowd = category in BDD_IGNORED or flags.get("crowd") or flags.get("ignored") or entry.get("id") == "-1"
    return Shape(sys.intern(name), box, bool(crowd))


def sample_outline(part: dg.Json) -> list[np.ndarray]:
    """Return points on one part of a BDD polygon. Each pair of "C" vertices controls a Bezier curve, and is off it."""
    vertices = np.array(part["vertices"] or [])
    types = part.get("types") or ""
    points = [vertex for index, vertex in enumerate(vertices) if types[index : index + 1] != "C"]
    t = np.linspace(0, 1, 33)[:, None]
    for pair in re.finditer("CC", types):
        a, b, c, d = vertices.take(range(pair.start() - 1, pair.start() + 3), axis=0, mode="wrap")
        points += list((1 - t) ** 3 * a + 3 * (1 - t) ** 2 * t * b + 3 * (1 - t) * t**2 * c + t**3 * d)
    return points


# URPC (Table 5): each type of water is a domain. A restyled image has the name and the label file of its original.

URPC_CLASSES = ["echinus", "starfish", "holothurian", "scallop", "waterweeds"]


def read_urpc(root: Path, warnings: Warnings) -> RecordsBySplit:
    files = list_files(root, defaultdict(list))
    by_split: RecordsBySplit = {"train": [], "val": [], "test": []}
    for split, originals, prefix, type_count in [("train", "train2017", "type", 7), ("test", "val2017", "val_type", 8)]:
        labels = {
            path: read_urpc_labels(path) for path in filter_by_directory(files, originals) if path.suffix == ".txt"
        }
        for domain in (f"{prefix}{number}" for number in range(1, type_count + 1)):
            images = {path.stem: path for path in filter_by_directory(files, domain) if path.suffix != ".txt"}
            if not images:
                warnings["water types without a directory, not used"].append(domain)
                continue
            for path, shapes in labels.items():
                if image := images.pop(path.stem, None):
                    by_split[split].append(build_record(image, domain, shapes, str(path), warnings, fractions=True))
                else:
                    warnings["missing images skipped"].append(f"{path} in {domain}")
            for image in images.values():
                warnings["images without annotation skipped"].append(str(image))
        if not by_split[split]:
            raise make_layout_error(root, "urpc")
    return by_split


def read_urpc_labels(path: Path) -> list[Shape]:
    """Read YOLO rows whose classes count from 1."""
    shapes = []
    with dg.name_errors(path):
        for label, x, y, width, height in np.array(dg.read_text(path).split(), float).reshape(-1, 5).tolist():
            if label not in range(1, len(URPC_CLASSES) + 1):
                raise ValueError(f"expected a class from 1 to {len(URPC_CLASSES)}, got {label:g}")
            shapes.append(
                Shape(URPC_CLASSES[int(label) - 1], (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
            )
    return shapes


# The demo. Background, texture and blur differ between the domains (covariate shift). In each, most shapes of a class
# have one colour, but the colour of each class differs too (concept shift).


class DemoStyle(NamedTuple):
    image_count: int
    background: tuple[int, int, int]
    texture_size: int
    sharpness: float
    colour_indices: tuple[int, int, int]  # the usual colour of each class


DEMO_SIDE = 96
DEMO_CLASSES = ("disc", "square", "triangle")
DEMO_COLOURS = [(225, 70, 60), (245, 215, 70), (90, 150, 245)]
DEMO_STYLES = {
    "meadow": DemoStyle(150, (60, 115, 55), 24, 1.0, (0, 1, 2)),
    "desert": DemoStyle(150, (160, 130, 90), 6, 0.7, (1, 2, 0)),
    "night": DemoStyle(150, (25, 25, 60), 48, 0.85, (2, 0, 1)),
    "fog": DemoStyle(60, (125, 130, 135), 12, 0.55, (0, 2, 1)),
}


@cache
def draw_demo() -> tuple[Path, list[Record]]:
    """Write the images to a temporary directory."""
    directory = Path(tempfile.mkdtemp(prefix="dg-demo-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    rng = np.random.default_rng(0)
    records = []
    for domain, style in DEMO_STYLES.items():
        for number in range(style.image_count):
            image, shapes = draw_demo_image(style, rng)
            image.save(path := directory / f"{domain}_{number}.bmp")
            records.append(build_record(path, domain, shapes, path.name, defaultdict(list)))
    return directory, records


def draw_demo_image(style: DemoStyle, rng: np.random.Generator) -> tuple[Image.Image, list[Shape]]:
    """Draw one to four shapes, each in a quadrant."""
    texture = rng.normal(style.background, 8) + rng.normal(0, 14, (style.texture_size, style.texture_size, 1))
    image = Image.fromarray(texture.clip(0, 255).astype(np.uint8)).resize((DEMO_SIDE, DEMO_SIDE))
    draw = ImageDraw.Draw(image)
    shapes = []
    for quadrant in rng.permutation(4)[: rng.integers(1, 5)]:
        label = int(rng.integers(3))
        side = int(rng.integers(18, 41))
        corner = DEMO_SIDE // 2 * np.array(divmod(quadrant, 2))
        x, y = (corner + rng.integers(0, DEMO_SIDE // 2 + 1 - side, 2)).tolist()
        right, bottom = x + side - 1, y + side - 1
        colour = DEMO_COLOURS[style.colour_indices[label] if rng.random() < 0.7 else rng.integers(3)]
        if DEMO_CLASSES[label] == "disc":
            draw.ellipse((x, y, right, bottom), colour)
        elif DEMO_CLASSES[label] == "square":
            draw.rectangle((x, y, right, bottom), colour)
        else:
            draw.polygon([(x, bottom), (right, bottom), (x + side // 2, y)], colour)
        shapes.append(Shape(DEMO_CLASSES[label], (x, y, x + side, y + side)))
    blurred_side = round(DEMO_SIDE * style.sharpness)
    return image.resize((blurred_side, blurred_side)).resize((DEMO_SIDE, DEMO_SIDE)), shapes


# Training batches

OBJECT_CROP_FRACTION = 0.5  # of the crops that contain an object by design; random ones rarely meet a sparse class
MIN_VISIBLE_FRACTION = 0.3  # of a box that a crop cuts

type TrainingSample = tuple[np.ndarray, dict[str, Any]]  # uint8 pixels [3, H, W] and a target


class TrainingDataset(torch.utils.data.Dataset[TrainingSample]):
    """Resized, cropped and flipped images. An item is (index, seed), and depends on nothing else."""

    def __init__(self, splits: Splits, config: dg.Config, pin_memory: bool = False) -> None:
        self.splits = splits
        self.records = splits.train
        self.config = config
        self.pin_memory = pin_memory
        self.label_of = {name: label for label, name in enumerate(splits.classes, 1)}
        domain_of = {name: domain for domain, name in enumerate(splits.domains)}
        self.domains = [domain_of[record.domain] for record in self.records]
        self.augment = dg.import_support("augment", "--recipe strong") if config.recipe == "strong" else None

        # A batch is padded to the median or the maximum of each side, so a run has at most four shapes.
        self.sizes = [scale_size(record.size, config.get_scale(record.size, record.domain)) for record in self.records]
        zoomed = np.multiply(self.sizes, self.augment.MAX_ZOOM if self.augment else 1)
        extents = np.minimum(zoomed, config.crop) if config.crop else np.array(self.sizes)
        self.padded_sizes = 32 * np.ceil(np.percentile(extents, [50, 100], axis=0, method="higher") / 32).astype(int)
        self.box_capacity = self.count_max_boxes()

        # The domains are drawn evenly, so the images of the smallest are drawn most often and are cached first.
        domain_sizes = Counter(self.domains)
        order = sorted(range(len(self.records)), key=lambda index: domain_sizes[self.domains[index]])
        byte_counts = np.cumsum([3 * math.prod(self.get_cached_size(index)) for index in order])
        budget = get_free_memory() / 2 / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.locks = {index: threading.Lock() for index in order[: np.searchsorted(byte_counts, budget)]}
        self.cache: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, item: tuple[int, list[int]]) -> TrainingSample:
        index, seed = item
        record, crop = self.records[index], self.config.crop
        rng = np.random.default_rng(seed)
        flips = rng.random() < 0.5 and self.config.flip
        size = np.array(self.sizes[index])  # of the whole resized image
        extent = np.minimum(size, crop) if crop else size
        if self.augment:
            zoom = self.augment.draw_zoom(np.random.default_rng([*seed, 1]))
            size = np.maximum(1, (size * zoom).round().astype(int))
            extent = np.minimum(size, crop or extent)
        labels = np.array([self.label_of.get(name, 0) for name in record.labels], dtype=np.int64)[~record.crowd]
        boxes = record.boxes[~record.crowd] * np.tile(size / record.size, 2)
        corner = choose_crop_corner(size, extent, boxes, labels, rng)

        pixels = crop_pixels(self.read_pixels(index), size, corner, extent)
        cropped = (boxes - np.tile(corner, 2)).clip(0, np.tile(extent, 2))
        keep = compute_areas(cropped) > MIN_VISIBLE_FRACTION * np.minimum(compute_areas(boxes), extent.prod())
        if flips:
            pixels = pixels[:, :, ::-1]
            cropped[:, [0, 2]] = extent[0] - cropped[:, [2, 0]]
        if self.augment:
            pixels = self.augment.restyle_pixels(pixels, rng)
        cropped = cropped.astype(np.float32)
        keep &= (cropped[:, 2:] > cropped[:, :2]).all(1)
        return pixels, {
            "boxes": torch.from_numpy(cropped[keep]),
            "labels": torch.from_numpy(labels[keep]),
            "domain": self.domains[index],
            "labelled": torch.tensor(self.splits.get_labelled_mask(record.domain)),
        }

    def collate_batch(self, samples: Sequence[TrainingSample]) -> dg.Batch:
        sizes = [pixels.shape[1:] for pixels, _ in samples]
        median, maximum = self.padded_sizes
        width, height = np.where(np.max(sizes, axis=0)[::-1] <= median, median, maximum).tolist()
        images = torch.empty(len(samples), 3, height, width, dtype=torch.uint8, pin_memory=self.pin_memory)
        for padded, (pixels, _) in zip(images.numpy(), samples, strict=True):
            if pixels.shape != padded.shape:
                padded.fill(0)
            padded[:, : pixels.shape[1], : pixels.shape[2]] = pixels
        targets = dg.pad_targets([target for _, target in samples], sizes, self.box_capacity, len(self.label_of))
        return dg.Batch(images, targets)

    def count_max_boxes(self) -> int:
        """Return an upper bound on the boxes of one sample."""
        window = self.config.crop * (self.augment.MAX_ZOOM if self.augment else 1)  # the widest view of a crop
        max_count = 1
        for record, size in sorted(zip(self.records, self.sizes, strict=True), key=lambda pair: -len(pair[0].boxes)):
            if len(record.boxes) <= max_count:
                break
            if not window:
                return len(record.boxes)
            # Every crop lies within a window 1.5 times its size on a grid of half its size.
            boxes = record.boxes * np.tile(np.divide(size, record.size), 2)
            starts = [np.arange(0, length, window / 2)[:, None] for length in size]
            in_x, in_y = (
                (boxes[:, 2 + axis] > starts[axis]) & (boxes[:, axis] < starts[axis] + 1.5 * window) for axis in (0, 1)
            )
            max_count = max(max_count, int((in_y.astype(np.float32) @ in_x.T).max()))
        return max_count

    def get_cached_size(self, index: int) -> tuple[int, int]:
        """An image that must be enlarged is cached at its own size, and only its crops are enlarged."""
        return min(self.sizes[index], self.records[index].size)

    def read_pixels(self, index: int) -> np.ndarray:
        if index not in self.locks:
            return self.decode_pixels(index)
        with self.locks[index]:
            if index not in self.cache:
                self.cache[index] = self.decode_pixels(index)
        return self.cache[index]

    def decode_pixels(self, index: int) -> np.ndarray:
        record, size = self.records[index], self.get_cached_size(index)
        image = read_image(record.path, min_side=2 * max(size)).resize(size, Image.Resampling.BILINEAR)
        if record.crowd.any():
            image = erase_crowds(image, record)
        return np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def choose_crop_corner(
    size: np.ndarray, extent: np.ndarray, boxes: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the top left corner: anywhere, or so that the crop contains the centre of an object of a random class."""
    if len(boxes) and rng.random() < OBJECT_CROP_FRACTION:
        box = rng.choice(boxes[labels == rng.choice(np.unique(labels))])
        centre = (box[:2] + box[2:]) / 2
        corner = centre - extent * rng.uniform(0.15, 0.85, 2)
        return corner.clip(0, size - extent).astype(int)
    return rng.integers(0, size - extent + 1)


def crop_pixels(pixels: np.ndarray, size: np.ndarray, corner: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Return a crop of `pixels` [3, H, W] as if they had first been resized to `size`. All three are (x, y)."""
    source_size = np.array(pixels.shape[:0:-1])
    if (source_size == size).all():
        return pixels[:, corner[1] : corner[1] + extent[1], corner[0] : corner[0] + extent[0]]
    low, high = corner * source_size / size, (corner + extent) * source_size / size
    start, end = (low.astype(int) - 2).clip(min=0), high.astype(int) + 3  # with a margin for the filter
    region = Image.fromarray(pixels[:, start[1] : end[1], start[0] : end[0]].transpose(1, 2, 0))
    box = (*(low - start).tolist(), *(high - start).tolist())
    return np.asarray(region.resize(tuple(extent.tolist()), Image.Resampling.BILINEAR, box)).transpose(2, 0, 1)


def erase_crowds(image: Image.Image, record: Record) -> Image.Image:
    """Fill crowds and difficult objects with the mean colour, so that no detector learns them as background."""
    exact = record.boxes * np.tile(np.divide(image.size, record.size), 2)
    boxes = np.hstack([np.floor(exact[:, :2]), np.ceil(exact[:, 2:])]).astype(int)
    erased = image.copy()
    colour = tuple(round(mean) for mean in ImageStat.Stat(image).mean)
    for box in boxes[record.crowd].tolist():
        erased.paste(colour, tuple(box))
    for box in boxes[~record.crowd].tolist():
        erased.paste(image.crop(tuple(box)), tuple(box))
    return erased


def get_free_memory() -> int:
    """Return the bytes that Linux reports as available, within any container's or job's limit; elsewhere, 4 GiB."""
    if not Path("/proc/meminfo").exists():
        return 2**32
    limits = [1024 * int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0])]
    for group in map(Path, re.findall(r":(?:memory)?:/(.*)", Path("/proc/self/cgroup").read_text())):
        for parent in (group, *group.parents):
            for name in (parent / "memory.max", "memory" / parent / "memory.limit_in_bytes"):
                if (path := "/sys/fs/cgroup" / name).exists():
                    limits += map(int, re.findall(r"\d+", path.read_text()))
    return min(limits)


def count_workers(requested: int | None = None) -> int:
    """Return the `requested` number of threads, or this process's share of the cores up to 16."""
    core_count = getattr(os, "process_cpu_count", os.cpu_count)() or 1  # Python 3.12 lacks the first
    share = core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(16, share)) if requested is None else requested


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, depth: int = 0
) -> Iterator[R]:
    """Like `map`, but computed in advance by up to `depth` items, and by at least one for each thread."""
    if not thread_count:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count)
    try:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(depth, thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class ThreadedDataLoader(torch.utils.data.DataLoader[TrainingSample]):
    """A DataLoader whose workers are threads. They share the cache of decoded images, and need no shared memory."""

    dataset: TrainingDataset

    def __init__(self, dataset: TrainingDataset, batch_sampler: dg.DomainSampler, workers: int | None) -> None:
        super().__init__(dataset, batch_sampler=batch_sampler, collate_fn=dataset.collate_batch)
        cached_count = len(dataset.locks)
        dg.log_message(f"{cached_count} of {len(dataset)} training images stay in memory once they are decoded.")
        if workers is None and cached_count == len(dataset) and not dataset.pin_memory:
            workers = 0  # on a CPU, they would only take cores from the network
        self.thread_count = count_workers(workers)

    def __iter__(self) -> Any:
        def load_batch(items: Any) -> dg.Batch:
            return self.collate_fn([self.dataset[item] for item in items])

        return map_in_threads(load_batch, self.batch_sampler or [], self.thread_count)


def count_annotations(splits: Splits) -> dg.Json:
    """Count images and boxes by split, domain and class. Crowd regions are not boxes."""
    counts: dg.Json = {split: {} for split in SPLIT_NAMES}
    for split, records in splits.as_dict().items():
        for domain, domain_records in group_by_domain(records).items():
            boxes = count_classes(domain_records)
            by_class = {name: boxes[name] for name in splits.classes if boxes[name]}
            counts[split][domain] = {"images": len(domain_records), "boxes": by_class}
    return counts


def main(argv: Sequence[object] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=dg.__version__)
    parser.add_argument("--data", default="demo", help="demo, gwhd, driving, urpc, or your own directory or file")
    for flag in ("--root", "--sources", "--target", "--classes", "--unlabelled"):
        parser.add_argument(flag, help="as for training")
    parser.add_argument("--skip-empty", action="store_true", help="as for training")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON; defects go to standard error")
    parser.add_argument("--all", action="store_true", help="name every file that has a defect")
    parser.add_argument("--verify", action="store_true", help="decode every image")
    parser.add_argument("--sheets", type=dg.expand_path, metavar="DIR", help="save a contact sheet of each domain here")
    args = parser.parse_args(None if argv is None else list(map(str, argv)))
    with dg.exit_on_error():
        if args.data in dg.BUILT_IN_SETS and not (args.classes or args.unlabelled or args.skip_empty):
            splits = load_splits(args.data, args.root, args.sources, args.target)
        else:
            support = dg.import_support("data.splits", "your own data, --classes, --unlabelled or --skip-empty")
            splits = support.load_any_splits(args)
            support.check_class_flag(splits)
        counts = count_annotations(splits)
        rows = [["split", "domain", "images", *splits.classes]]
        for split, domains in counts.items():
            for domain, entry in domains.items():
                rows.append([split, domain, entry["images"], *(entry["boxes"].get(name, 0) for name in splits.classes)])
        print(json.dumps(counts) if args.json else dg.format_table(rows, name_columns=2) + "\n")
        print(splits.format_summary(None if args.all else 3), file=sys.stderr if args.json else sys.stdout)
        if args.verify:
            deque(map_in_threads(lambda record: read_image(record.path, 1), splits.records, count_workers()), maxlen=0)
        if args.sheets:
            dg.import_support("reports.pictures", "--sheets").save_contact_sheets(splits, args.sheets)


if __name__ == "__main__":
    main()
