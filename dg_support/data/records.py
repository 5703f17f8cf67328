"""Reads every label file under a directory, and turns the annotations that have an image into checked records."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import datasets
from datasets import ANY_CLASS, Record, Shape, Warnings
from dg_common import InputError, fold_case, get_class_key

from ..formats import detect, yolo
from ..formats.csv_boxes import HEADER_ADVICE
from ..formats.shapes import READABLE_FORMATS, Annotation
from ..images import IMAGE_SUFFIXES, VIDEO_ADVICE, VIDEO_SUFFIXES, filter_by_suffix, list_pages
from .pairing import KIND_NAMES, ImageIndex

IGNORE_REGION = re.compile(r"_*(ignored?([ _-]?regions?)?|don'?t[ _-]?care)_*", re.IGNORECASE)  # as a class name
NO_OBJECT_NAMES = ("empty", "blank", "background", "none")  # of a label without a box, on an image without objects
MAX_FRACTION_WITHOUT_FILE = 0.2  # if more of a directory's images lack a YOLO file, they are unlabelled, not empty

type Descriptions = dict[Record, list[Annotation]]  # each image, and every annotation of it


def read_records(root: Path, files: list[Path], given_file: Path | None, warnings: Warnings) -> Descriptions:
    """`given_file` is the only label file to read, or a YAML file with the class names."""
    images = filter_by_suffix(files, *IMAGE_SUFFIXES)
    if not images:
        advice = f". {VIDEO_ADVICE}" if filter_by_suffix(files, *VIDEO_SUFFIXES) else ""
        raise InputError(f"{root}: there is no image here{advice}")
    index = ImageIndex(root, images)
    label_files = filter_by_suffix(files, *detect.LABEL_SUFFIXES)
    if given_file and given_file.suffix.lower() in detect.LABEL_SUFFIXES:
        label_files, given_file = [given_file], None
    by_format: dict[str, list[Annotation]] = {suffix: [] for suffix in detect.LABEL_SUFFIXES}
    for path in label_files:
        by_format[path.suffix.lower()] += detect.read_labels(path, warnings)
    yolo_files = detect.find_yolo_files(label_files, lambda path: bool(index.find_key(path.stem)))
    for directory, paths in yolo_files.items():
        site = root.joinpath(
            *(part for part in directory.relative_to(root).parts[:1] if part.lower() not in KIND_NAMES)
        )
        by_format[".txt"] += yolo.read_yolo(paths, yolo.find_classes(directory, site, root, given_file), warnings)
    if not any(by_format.values()):
        raise make_no_labels_error(root, label_files)

    descriptions: Descriptions = {}
    by_path: dict[Path, Record] = {}
    missing = []
    for annotations in by_format.values():  # separately, because each format may have a directory of its own
        pairs = list(zip(annotations, index.pair_annotations(annotations), strict=True))
        missing += [annotation for annotation, image in pairs if not image]
        records = [(annotation, build_record(annotation, image, warnings)) for annotation, image in pairs if image]
        check_box_convention(records)
        for annotation, record in records:
            first = by_path.setdefault(record.path, record)
            descriptions.setdefault(first, []).append(annotation)
            if first is not record:
                check_same_objects(first, record, descriptions[first], warnings)
    locations = [f"{annotation.location}: {annotation.names[0]}" for annotation in missing]
    datasets.check_missing_images(root, locations, len(descriptions), warnings)
    if not missing:  # an unpaired label may be that of an image that seems to have none
        descriptions |= find_empty_images(descriptions, images, warnings)

    for record, (annotation, *_) in list(descriptions.items()):
        if yolo.UNNAMED in record.labels:
            raise InputError(
                f"{annotation.file}: YOLO labels need class names, in a classes.txt, obj.names or data.yaml"
            )
        if not record.labels and any(shape.name.strip().lower() not in NO_OBJECT_NAMES for shape in annotation.shapes):
            warnings["images left out, as none of their objects has a box"].append(str(record.path))
            del descriptions[record]
    return descriptions


def make_no_labels_error(root: Path, label_files: list[Path]) -> InputError:
    if not label_files and (
        root.name.lower() in KIND_NAMES or filter_by_suffix(root.parent.iterdir(), *detect.LABEL_SUFFIXES)
    ):
        return InputError(f"{root}: there is no label file. If the labels are beside it, give --data {root.parent}")
    if not label_files:
        return InputError(f"{root}: there is no label file. {READABLE_FORMATS}")
    advice = f"For a table, {HEADER_ADVICE}. " if filter_by_suffix(label_files, *detect.TABLE_SUFFIXES) else ""
    return InputError(f"found no labels in {', '.join(map(str, label_files[:5]))}. {advice}{READABLE_FORMATS}")


def build_record(annotation: Annotation, image: Path, warnings: Warnings) -> Record:
    location = annotation.location
    shapes = [shape._replace(name=shape.name.strip()) for shape in annotation.shapes]
    shapes = [Shape(ANY_CLASS, shape.box, True) if IGNORE_REGION.fullmatch(shape.name) else shape for shape in shapes]
    boxes = np.array([shape.box for shape in shapes])
    if not annotation.fractions and len(boxes) and 0 < boxes.max() <= 1.01 and (boxes % 1).any():
        raise InputError(f"{location}: the boxes are fractions of the image, such as {boxes[0].tolist()}; give pixels")
    record = datasets.build_record(image, annotation.domain, shapes, location, warnings, annotation.fractions)
    width, height = annotation.size
    if width > 0 and height > 0 and (round(width), round(height)) != record.size:
        raise InputError(
            f"{location}: the boxes are for an image of {width:g}x{height:g}, but {image} is "
            f"{record.size[0]}x{record.size[1]} (after any EXIF rotation). Export again or, if the boxes fit, correct "
            "the stated size"
        )
    if "" in record.labels:
        raise InputError(f"{location}: an object has no class name")
    first_rows: dict[tuple[str, bytes], int] = {}
    for row, (label, box) in enumerate(zip(record.labels, record.boxes, strict=True)):
        first_rows.setdefault((label, box.tobytes()), row)
    if repeat_count := len(record.labels) - len(first_rows):
        warnings["repeated boxes dropped"] += [location] * repeat_count
        record.keep_objects(list(first_rows.values()))
    if image.suffix.lower() in (".tif", ".tiff", ".gif"):
        with datasets.open_image(image) as file:
            if len(list_pages(file)) > 1:
                warnings["images of which only the first page is read"].append(str(image))
    return record


def check_box_convention(records: list[tuple[Annotation, Record]]) -> None:
    """Refuse pixel boxes of which many reach far beyond their image, although all would fit in another convention."""
    rows = [
        (*shape.box, *record.size)
        for annotation, record in records
        if not annotation.fractions
        for shape in annotation.shapes
    ]
    corners, far_corners, image_sizes = np.hsplit(np.reshape(rows, (-1, 6)), 3)
    sizes = far_corners - corners
    if (far_corners > image_sizes + sizes / 8).any(1).sum() <= max(1, len(rows) / 10):
        return
    file = records[0][0].file
    if ((corners < sizes) & (sizes <= image_sizes + 1)).all():
        raise InputError(f"{file}: the boxes seem to be corners, x1 y1 x2 y2, where [x, y, width, height] is expected")
    if ((corners >= sizes / 2 - 1) & (corners + sizes / 2 <= image_sizes + 1)).all():
        raise InputError(
            f"{file}: x and y seem to be centres, since many boxes leave their image and none does as centres. "
            "Give the top left corner or, in a CSV file, name the columns x_center,y_center,width,height"
        )


def check_same_objects(first: Record, second: Record, annotations: list[Annotation], warnings: Warnings) -> None:
    """An image may be described twice if both agree, to within the two pixels by which formats round."""
    is_alike = abs(first.boxes[:, None] - second.boxes).max(-1, initial=0) <= 2
    if yolo.UNNAMED not in second.labels:
        first_keys, second_keys = (np.array([*map(get_class_key, record.labels)], str) for record in (first, second))
        is_alike &= first_keys[:, None] == second_keys
    domains = {fold_case(annotation.domain) for annotation in annotations} - {""}
    if not (is_alike.any(0).all() and is_alike.any(1).all()) or len(domains) > 1:
        raise InputError(
            f"{annotations[-1].location}: {second.path} is already described by {annotations[0].location}, with "
            "other objects or another domain; remove the one that is out of date"
        )
    warnings["images described twice, read once"].append(str(second.path))


def find_empty_images(descriptions: Descriptions, images: list[Path], warnings: Warnings) -> Descriptions:
    """Return the images that lack a YOLO file because they have no object."""
    neighbours = {
        record.path.parent: annotations[0] for record, annotations in descriptions.items() if annotations[0].fractions
    }
    described = {record.path for record in descriptions}
    image_counts = Counter(path.parent for path in images)
    undescribed = defaultdict(list)
    for path in images:
        if path.parent in neighbours and path not in described:
            undescribed[path.parent].append(path)
    empty = {}
    for directory, paths in undescribed.items():
        neighbour = neighbours[directory]
        is_few = len(paths) <= max(1, MAX_FRACTION_WITHOUT_FILE * image_counts[directory])
        for path in paths if is_few else []:
            warnings["images without a label file, taken as empty"].append(str(path))
            annotation = Annotation(neighbour.file, str(path), (path.name,), [], class_list=neighbour.class_list)
            empty[build_record(annotation, path, warnings)] = [annotation]
    return empty
