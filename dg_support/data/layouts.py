"""Finds the domain and the split of each image of the user's data, and accounts for what is not used."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import datasets
from datasets import SPLIT_NAMES, Record, Warnings
from dg_common import InputError, expand_path, fold_case, read_json, read_text

from ..formats import yolo
from ..formats.detect import LABEL_SUFFIXES
from ..formats.shapes import READABLE_FORMATS, SPLIT_VALUE, Annotation
from ..images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, filter_by_suffix
from .pairing import KIND_NAMES, get_image_key, parse_roboflow_original
from .records import Descriptions, read_records

PRELABELS = "annotations.coco.json"  # in the output of --predict
YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_WORD = re.compile(f"{SPLIT_VALUE.pattern}(sets?|data|images|imgs|labels)?")
GENERIC_WORDS = KIND_NAMES | {"data", "dataset", "set", "split", "obj"}

type Claims = dict[Record, list[tuple[str, str, str]]]  # image -> (kind of source, split, source)


class Layout(NamedTuple):
    root: Path
    by_split: datasets.RecordsBySplit  # with a fourth key, "unlisted", for images that the declared splits omit
    descriptions: Descriptions


def list_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split(name: str) -> str | None:
    """Return the split that a name declares with one of its words. A name with several declares none."""
    splits = {match[1] for match in map(SPLIT_WORD.fullmatch, list_words(name)) if match}
    return splits.pop() if len(splits) == 1 else None


def is_generic(name: str) -> bool:
    """Whether a directory's name gives only a split or a kind of file, and so no domain."""
    only_split = all(SPLIT_WORD.fullmatch(word) or word in GENERIC_WORDS for word in list_words(name))
    return name.lower() in KIND_NAMES or bool(parse_split(name) and only_split)


def read_layout(path: Path, root: Path | None, warnings: Warnings) -> Layout:
    """Read a directory, or a CSV, COCO or YAML file."""
    if (path / "counts.csv").is_file() and (path / PRELABELS).is_file():
        path = path / PRELABELS
    root = find_root(path, root)
    all_files = datasets.list_files(root, warnings)
    files = [file for file in all_files if "runs" not in file.relative_to(root).parts[:-1]]  # detectors' output
    if not filter_by_suffix(files, *IMAGE_SUFFIXES):
        files = all_files
    descriptions = read_records(root, files, None if path.is_dir() else path, warnings)
    label_files = {annotation.file for annotations in descriptions.values() for annotation in annotations}

    # Directories that only wrap the data say nothing about it.
    base = root
    used_files = [
        *(record.path for record in descriptions),
        *(file for file in label_files if file.is_relative_to(root)),
    ]
    for name in Path(os.path.commonpath([file.parent for file in used_files] or [root])).relative_to(root).parts:
        if is_generic(name):
            break
        base = base / name
    assign_domains(descriptions, base, root)

    yaml_files = [file for file in filter_by_suffix(files, *YAML_SUFFIXES) if yolo.read_data_yaml(file)]
    list_files = [
        file for file in filter_by_suffix(files, ".txt") if file not in label_files and parse_split(file.stem)
    ]
    if path.is_file():
        yaml_files = filter_by_suffix([path], *YAML_SUFFIXES)
    claims, used_lists = read_split_lists(list(descriptions), yaml_files, [] if path in yaml_files else list_files)
    splits = {
        record: find_split(record, annotations, base, claims[record]) for record, annotations in descriptions.items()
    }

    def get_scope(record: Record) -> str:
        return next((name for name in record.path.parent.relative_to(base).parts[:1] if not is_generic(name)), "")

    scopes = {
        get_scope(record) for record, split in splits.items() if split == "train" and not parse_split(record.domain)
    }
    by_split: datasets.RecordsBySplit = {name: [] for name in (*SPLIT_NAMES, "unlisted")}
    for record in sorted(descriptions, key=lambda record: record.domain):
        by_split[splits[record] or ("unlisted" if scopes & {"", get_scope(record)} else "train")].append(record)
    report_unused_files(all_files, {*used_files, *used_lists, *yaml_files}, warnings)
    return Layout(root, by_split, descriptions)


def find_root(path: Path, root: Path | None) -> Path:
    """Return the directory that holds the images."""
    suffix = path.suffix.lower()
    if path.is_dir():
        if root:
            raise InputError(f"--root has no meaning with a directory: give only --data {path}")
        return path
    if suffix in YAML_SUFFIXES:
        entries = read_yaml_entries(path, strict=True)
        root = Path(os.path.commonpath(list(entries)))
        while root.is_file() or any(part.lower() in KIND_NAMES for part in root.parts[-2:]) or is_generic(root.name):
            root = root.parent  # up to where the labels are too
        return root
    if suffix not in LABEL_SUFFIXES:
        advice = "Unpack it, and give its directory" if re.search(r"zip|tar|gz|7z|rar", suffix) else READABLE_FORMATS
        raise InputError(f"{path}: --data takes a directory, or a CSV, COCO or YAML file. {advice}")
    if not root and path.name == PRELABELS:
        root = Path(read_json(path).get("info", {}).get("image_root") or path)
        root = root if root.is_dir() else None
    if not root:  # the file may be in a directory of its own, beside that of the images
        has_images = filter_by_suffix(datasets.list_files(path.parent, defaultdict(list)), *IMAGE_SUFFIXES)
        root = path.parent if has_images and path.parent.name.lower() not in KIND_NAMES else path.parent.parent
    return root


def assign_domains(descriptions: Descriptions, base: Path, root: Path) -> None:
    """An image's domain is in its label file, or else is its first directory whose name is not generic."""
    names = {}
    for record in descriptions:
        names[record] = next((name for name in record.path.parent.relative_to(base).parts if not is_generic(name)), "")
    if all(map(parse_split, names.values())):  # such as north_train and north_test
        pattern = re.compile(rf"[\W_]*{SPLIT_WORD.pattern}[\W_]*$|^{SPLIT_WORD.pattern}[\W_]*", re.IGNORECASE)
        names = {record: pattern.sub("", name) for record, name in names.items()}
    has_several = len(set(names.values())) > 1
    spellings: dict[str, str] = {}
    for record, annotations in descriptions.items():
        stated = next((annotation.domain for annotation in annotations if annotation.domain), "")
        domain = stated or (names[record] if has_several else "") or base.name
        record.domain = spellings.setdefault(fold_case(domain), domain)
        original = parse_roboflow_original(record.path)
        record.scene = f"{record.domain}/{original}" if original else record.path.relative_to(root).as_posix()


def find_split(
    record: Record, annotations: list[Annotation], base: Path, claims: list[tuple[str, str, str]]
) -> str | None:
    """Return the split that the directories, label file names, columns and lists (`claims`) declare for an image.

    Sources of different kinds must agree. An image that sources of one kind put in two splits is in the later one.
    """
    claims = list(claims)
    for file in (record.path, *(annotation.file for annotation in annotations)):
        for directory in file.parents[: len(file.parts) - len(base.parts) - 1] if file.is_relative_to(base) else []:
            claims.append((str(directory), parse_split(directory.name) or "", f"the directory {directory}"))
    for annotation in annotations:
        if annotation.shares_file:
            claims.append(("label file", parse_split(annotation.file.stem) or "", f"the name of {annotation.file}"))
        claims.append(("column", parse_split(annotation.split) or "", annotation.location))
    ordered = sorted((claim for claim in claims if claim[1]), key=lambda claim: SPLIT_NAMES.index(claim[1]))
    sources = dict({kind: (split, source) for kind, split, source in ordered}.values())
    if len(sources) > 1:
        first, second, *_ = (f"{split} by {source}" for split, source in sources.items())
        raise InputError(f"{record.path} is {first}, but {second}; rename or correct one")
    return next(iter(sources), None)


def read_yaml_entries(path: Path, strict: bool) -> dict[Path, str]:
    """Return the split of each directory and list file in Ultralytics' data.yaml.

    Exports have paths from another computer, so leading directories may be dropped. An entry that is repeated, as
    when val names the training images, keeps its first split.
    """
    config = yolo.read_data_yaml(path)
    prefix = Path(os.path.expanduser(str(config.get("path") or ".").replace("\\", "/")))
    entries: dict[Path, str] = {}
    for split in SPLIT_NAMES:
        values = [value for key, value in config.items() if value and is_generic(key) and parse_split(key) == split]
        for entry in (entry for value in values for entry in (value if isinstance(value, list) else [value])):
            listed = Path(str(entry).replace("\\", "/"))
            tails = [
                Path(*full.parts[start:]) for full in (prefix / listed, listed) for start in range(len(full.parts))
            ]
            paths = [expand_path(path.parent / tail) for tail in tails]
            paths = [found for found in paths if found.exists() and (strict or found.is_relative_to(path.parent))]
            paths.sort(
                key=lambda found: not found.is_relative_to(expand_path(path.parent / prefix))
            )  # Roboflow adds ../
            if paths:
                entries.setdefault(paths[0], split)
            elif strict and split != "test":  # Roboflow lists a test directory also when it wrote none
                raise InputError(f"{path}: {split} is {entry}, which exists neither here nor under path: {prefix}")
    if strict and "train" not in entries.values():
        raise InputError(f"{path}: it must say where the images are, as in 'train: images/train'")
    return entries


def read_split_lists(records: list[Record], yaml_files: list[Path], list_files: list[Path]) -> tuple[Claims, set[Path]]:
    """Return what the YAML files and the lists of image names declare, and the lists that name an image."""
    entries = [(entry, split, path) for path in yaml_files for entry, split in read_yaml_entries(path, False).items()]
    entries += [(path, parse_split(path.stem) or "", path) for path in list_files]
    by_key = defaultdict(list)
    for record in records:
        by_key[get_image_key(record.path.name)].append(record)
    claims: Claims = defaultdict(list)
    used = set()
    for entry, split, source in entries:
        listed = [record for record in records if record.path.is_relative_to(entry)] if entry.is_dir() else []
        for line in [] if entry.is_dir() else read_text(entry).splitlines():
            name = Path(line.strip().replace("\\", "/"))
            candidates = by_key.get(get_image_key(name.name), [])
            fits = [  # the nearest to the list, and then the one in the directory that the line names
                (len(Path(os.path.commonpath([record.path, entry])).parts), record.path.parent.name == name.parent.name)
                for record in candidates
            ]
            listed += [record for record, fit in zip(candidates, fits, strict=True) if fit == max(fits)]
        for record in listed:
            claims[record].append(("list" if source == entry else "YAML", split, str(source)))
            used.add(entry)
    return claims, used


def report_unused_files(files: list[Path], used: set[Path], warnings: Warnings) -> None:
    """Name each directory of which nothing is used, and in the others each image and label file that is not."""
    used_directories = {
        parent for directory in {path.parent for path in used} for parent in (directory, *directory.parents)
    }
    reported = {location for locations in warnings.values() for location in locations}
    unused = defaultdict(list)
    for path in filter_by_suffix(files, *IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *LABEL_SUFFIXES, ".xlsx", ".xls", ".zip"):
        if path in used or yolo.is_class_list(path) or str(path) in reported:
            continue
        if outermost := [parent for parent in path.parents if parent not in used_directories][-1:]:
            unused["directories not used", outermost[0]].append(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            warnings["images without annotation skipped"].append(str(path))
        else:
            unused["files without labels or images for them, not used", path.parent].append(path)
    for (description, directory), paths in unused.items():
        if description.startswith("directories") or len(paths) > 10:
            warnings[description].append(
                f"{directory}: {len(paths)} file(s), such as {paths[0].relative_to(directory)}"
            )
        else:
            warnings[description] += map(str, paths)
