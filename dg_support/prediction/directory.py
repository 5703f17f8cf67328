"""--predict: detects the objects in every image of a directory, and writes the files of the results."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from PIL import Image

import datasets
import dg_common as dg
import evaluate

from ..data.classes import parse_class_flag, rename_classes
from ..data.layouts import PRELABELS
from ..reports import pictures
from ..reports.markup import format_csv
from .inputs import find_images, iterate_file
from .predictor import Failure, Prediction, TilingPredictor, format_readings

MAX_NAME_LENGTH = 255  # bytes, on most file systems
MAX_PICTURE_SIDE = 8192
MIN_VALIDATION_OBJECTS = 100  # with fewer, a precision or recall is uncertain by over ten points


def list_objects(prediction: Prediction) -> list[tuple[str, float, list[float]]]:
    """Return each object's class, and its rounded score and box."""
    scores = prediction["scores"].double().numpy().round(6).tolist()
    boxes = prediction["boxes"].double().numpy().round(1).tolist()
    return list(zip(prediction["names"], scores, boxes, strict=True))


class PredictionWriter:
    """The CSV files grow with each image, and the JSON files are written however the command ends."""

    def __init__(self, directory: Path, root: Path, classes: list[str], rule: evaluate.CountingRule) -> None:
        self.directory = directory
        self.root = root
        self.classes = classes
        self.rule = rule
        self.results: list[tuple[Prediction, tuple[int, int]]] = []  # with each image's size
        self.skipped: list[dict[str, str | None]] = []
        self.append_rows("detections.csv", [["image", "class", "score", "x1", "y1", "x2", "y2"]])
        self.append_rows("counts.csv", [["image", "total", *classes]])
        pictures.write_legend(directory, classes)

    def append_rows(self, file_name: str, rows: Sequence[Sequence[object]]) -> None:
        path = self.directory / file_name
        with dg.name_errors(path), path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(format_csv(rows))

    def add_prediction(self, prediction: Prediction, size: tuple[int, int]) -> None:
        self.results.append((prediction, size))
        image, names = prediction["image"], prediction["names"]
        self.append_rows(
            "detections.csv", [[image, name, score, *box] for name, score, box in list_objects(prediction)]
        )
        self.append_rows("counts.csv", [[image, len(names), *map(names.count, self.classes)]])

    def add_failure(self, name: str | None, cause: str) -> None:
        dg.log_message(f"Skipped {cause}")
        self.append_rows("skipped.csv", [[name, cause]] if self.skipped else [["image", "cause"], [name, cause]])
        self.skipped.append({"image": name, "cause": cause})

    def save_picture(self, prediction: Prediction, image: Image.Image) -> None:
        path = self.directory / "pictures" / f"{prediction['image']}.jpg"
        if len(encoded := os.fsencode(path.name)) > MAX_NAME_LENGTH:
            path = path.with_name(
                f"{encoded[:200].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}.jpg"
            )
        captions = pictures.list_captions(self.classes)
        marks = []
        for name, score, box in list_objects(prediction):
            index = self.classes.index(name)
            marks.append(pictures.Mark(box, pictures.get_colour(index), f"{captions[index]} {score:.2f}".strip()))
        picture = pictures.draw_marks(image, marks, min(max(image.size), MAX_PICTURE_SIDE))
        with dg.name_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path, quality=90)

    def close(self) -> None:
        entries, images = [], []
        annotations: list[dg.Json] = []
        for image_id, (prediction, (width, height)) in enumerate(self.results, 1):
            objects = [{"class": name, "score": score, "box": box} for name, score, box in list_objects(prediction)]
            entry: dg.Json = {"image": prediction["image"], "count": len(objects), "scale": prediction["scale"]}
            entries.append(entry | {"reading": prediction["reading"], "objects": objects})
            images.append({"id": image_id, "file_name": prediction["image"], "width": width, "height": height})
            for name, score, (x1, y1, x2, y2) in list_objects(prediction):
                bbox = [x1, y1, round(x2 - x1, 1), round(y2 - y1, 1)]
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": self.classes.index(name) + 1}
                shape = {"bbox": bbox, "area": round(bbox[2] * bbox[3], 2), "segmentation": [], "iscrowd": 0}
                annotations.append(ids | shape | {"score": score})
        detections = {"threshold": self.rule.threshold, "class_thresholds": self.rule.class_thresholds}
        dg.write_text(
            self.directory / "detections.json", json.dumps(detections | {"images": entries, "skipped": self.skipped})
        )
        coco = {
            "info": {"description": "Model-labelled; check before training on it", "image_root": str(self.root)},
            "licenses": [],  # Roboflow's uploader needs the key
            "categories": evaluate.list_categories(self.classes),
            "images": images,
            "annotations": annotations,
        }
        dg.write_text(self.directory / PRELABELS, json.dumps(coco))


def apply_class_flag(predictor: TilingPredictor) -> tuple[list[str], list[float]]:
    """Return each class's name under --classes, which is "" for one that it drops, and each class's threshold."""
    flag = predictor.config.classes if "classes" in predictor.config.given else None
    predictor.build_thresholds(None, [old for old, _ in parse_class_flag(flag or "") if old != "*"])  # checks the names
    names = rename_classes(predictor.classes, flag)
    selected = [old for old, new in zip(predictor.classes, names, strict=True) if new]
    return names, predictor.build_thresholds(None, selected)


def predict_directory(predictor: TilingPredictor, source: Path, out: str | None) -> Path:
    """Return the output directory. It may be among the images, because `list_files` omits it."""
    source = dg.expand_path(source)
    root = source if source.is_dir() else source.parent
    warnings: datasets.Warnings = defaultdict(list)
    paths = find_images(source, warnings)
    names, thresholds = apply_class_flag(predictor)
    inputs = (page for path in paths for page in iterate_file(path, path.relative_to(root).as_posix()))
    classes = list(dict.fromkeys(filter(None, names)))
    with (
        dg.create_output_directory(out, "predict") as directory,
        closing(PredictionWriter(directory, root, classes, predictor.rule)) as writer,
    ):
        for location in warnings.pop(datasets.UNREADABLE_DIRECTORIES, []):
            writer.add_failure(location, f"{location}: cannot read the directory")
        for description, locations in warnings.items():
            dg.log_message(f"{description.capitalize()}: {'; '.join(locations)}")

        def predict_images() -> Iterator[tuple[Prediction, Image.Image]]:
            progress_line = dg.ProgressLine("image")
            for count, result in enumerate(predictor.detect_inputs(inputs, min(thresholds)), 1):
                progress_line.update(count, max(count, len(paths)))
                if isinstance(result, Failure):
                    writer.add_failure(result.name, str(result.error))
                elif isinstance(image := result[0].pixels, Image.Image):
                    prediction = predictor.build_prediction(*result, thresholds, names)
                    writer.add_prediction(prediction, image.size)
                    yield prediction, image

        for _ in datasets.map_in_threads(
            lambda pair: writer.save_picture(*pair), predict_images(), predictor.thread_count
        ):
            pass
    predictions = [prediction for prediction, _ in writer.results]
    dg.log_message(format_readings(Counter(prediction["reading"] for prediction in predictions)))
    object_count = sum(len(prediction["names"]) for prediction in predictions)
    others = "".join(f", {name} {threshold:.2f}" for name, threshold in predictor.rule.class_thresholds.items())
    scores = f"{predictor.rule.threshold:.2f}{others}"
    dg.log_message(f"{object_count} objects in {len(predictions)} image(s), at a score above {scores}.")
    dg.log_message(f"{describe_validation(predictor)}\nResults: {directory}")
    if writer.skipped:
        raise dg.InputError(f"{len(writer.skipped)} input(s) could not be read; {directory / 'skipped.csv'} names them")
    return directory


def describe_validation(predictor: TilingPredictor) -> str:
    validation = predictor.checkpoint.get("validation")
    advice = "To measure it, score labelled images with --checkpoint and --data."
    if not validation or predictor.config.threshold is not None:
        return f"This model's precision and recall at this threshold are not recorded. {advice}"
    if validation["objects"] < MIN_VALIDATION_OBJECTS:
        return f"Validation had only {validation['objects']} objects, too few to state this model's accuracy. {advice}"
    return (
        f"On validation ({validation['objects']} objects, mAP50 {evaluate.format_percent(validation['map50'])}), "
        f"precision was {validation['precision']:.0%} and recall {validation['recall']:.0%}. New sites are harder."
    )
