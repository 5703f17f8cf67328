"""Computes the tables, charts and pictures of report.html."""

import base64
import io
from itertools import pairwise
from pathlib import Path

import numpy as np

import datasets
import dg_common as dg
import evaluate
from evaluate import ORDINARY, Matches, format_percent

from ..probe import Projections
from .charts import Chart, build_chart
from .markup import Table, render_page
from .pictures import Mark, draw_marks, list_captions, list_legend

SIZE_BINS = [0, 16, 32, 64, 128, 256]  # pixels
TRUE_COLOUR, FALSE_COLOUR, MISSED_COLOUR = (0, 200, 255), (255, 70, 70), (255, 230, 0)


def write_report(
    directory: Path,
    checkpoint: dg.Json,
    splits: datasets.Splits,
    results: evaluate.Results,
    epochs: list[dg.Json],
    projections: Projections,
) -> None:
    records, matches, metrics = results
    settings = checkpoint["settings"]
    rule = evaluate.CountingRule(metrics["threshold"], metrics["class_thresholds"], checkpoint["class_groups"])
    reported = evaluate.match_reported(matches.truth, matches.detections, rule)
    tables = {
        "overall": evaluate.build_overall_table(metrics),
        "ap": evaluate.build_ap_table(metrics),
        "splits": build_splits_table(checkpoint, metrics, reported),
        "counts": build_counts_table(metrics),
        "recall_by_size": build_recall_table(reported),
        "confusions": build_confusion_table(reported),
    }
    if probe := metrics.get("probe"):
        tables["probe"] = [
            ["map points", "instances", "chance", "images a domain"],
            [*(f"{probe[x]:.2f}" for x in ("image", "instance", "chance")), str(probe["views"])],
        ]
    count_charts = [build_count_chart(reported)]
    if curves := {f"IoU {iou}": (evaluate.RECALLS, values) for iou, values in metrics["curves"].items()}:
        count_charts.append(build_chart("Precision", "recall", curves, y_max=1))
    best, worst = rank_images(reported)
    hidden = (*dg.ENVIRONMENT_SETTINGS, "data")
    page = render_page(
        "report.html",
        title=f"{checkpoint['script']}.py, method {settings['method']}, trained on {Path(settings['data']).name}",
        checkpoint=checkpoint,
        metrics=metrics,
        caveats=evaluate.list_caveats(metrics),
        tables=tables,
        count_charts=count_charts,
        legend=list_legend(splits.classes),
        best_images=[draw_example(records[index], index, reported) for index in best],
        worst_images=[draw_example(records[index], index, reported) for index in worst],
        feature_charts=build_feature_charts(projections),
        training_charts=build_training_charts(epochs) if epochs else [],
        summary=splits.format_summary().splitlines()[-1],
        settings={name: value for name, value in settings.items() if value not in (None, {}) and name not in hidden},
    )
    dg.write_text(directory / "report.html", page)


def build_splits_table(checkpoint: dg.Json, metrics: dg.Json, reported: Matches) -> Table:
    rows = {
        "val": checkpoint.get("validation"),
        metrics["split"]: reported.compute_totals() | {"map50": metrics["map50"]},
    }
    table = [["split", "objects", "mAP50", "precision", "recall"]]
    for split, row in rows.items():
        if row:
            table.append(
                [split, str(row["objects"]), *(format_percent(row[x]) for x in ("map50", "precision", "recall"))]
            )
    return table


def build_counts_table(metrics: dg.Json) -> Table:
    table = [["domain", "class", "true", "counted", "precision", "recall"]]
    for domain, classes in metrics["counts"].items():
        for name, row in classes.items():
            rates = format_percent(row["precision"]), format_percent(row["recall"])
            table.append([domain, name, str(row["objects"]), str(row["detections"]), *rates])
    return table


def build_recall_table(reported: Matches) -> Table:
    truth = reported.truth.boxes
    bins = np.digitize(np.sqrt(truth.xywh[:, 2:].prod(1)), SIZE_BINS[1:])
    titles = [*(f"{low} to {high}" for low, high in pairwise(SIZE_BINS)), f"over {SIZE_BINS[-1]}"]
    table = [["side in pixels", "objects", "recall"]]
    for index, title in enumerate(titles):
        is_found = reported.is_found[(bins == index) & (truth.value == ORDINARY), 0]
        if len(is_found):
            table.append([title, str(len(is_found)), format_percent(is_found.mean())])
    return table


def build_confusion_table(reported: Matches) -> Table:
    """Count what each true class was reported as. Errors are matched again, whatever their class."""
    classes, background = reported.truth.classes, len(reported.truth.classes)
    counts = np.zeros((background + 1, background + 1), int)
    hit_labels = reported.detections.label[reported.is_hit[:, 0]]
    np.add.at(counts, (hit_labels, hit_labels), 1)
    missed = reported.truth.boxes.select(~reported.is_found[:, 0] & (reported.truth.boxes.value == ORDINARY))
    false = reported.detections.select(reported.is_counted[:, 0] & ~reported.is_hit[:, 0])
    false = false.select(np.lexsort((-false.value, false.image)))  # the order that Matches keeps
    classless = reported.truth._replace(boxes=missed._replace(label=0 * missed.label))
    errors = Matches(classless, false._replace(label=0 * false.label), [0.5])
    np.add.at(counts, (np.append(missed.label, background)[errors.matched_box[:, 0]], false.label), 1)
    np.add.at(counts[:, background], missed.label[~errors.is_found[:, 0]], 1)
    rows = [[name, *map(str, row)] for name, row in zip([*classes, "no object"], counts, strict=True) if row.any()]
    return [["true class, counted as", *classes, "nothing"], *rows]


def build_count_chart(reported: Matches) -> Chart:
    object_counts, detection_counts, _ = reported.count_per_image()
    domains = np.array(reported.truth.domains)
    series = {
        str(name): (object_counts[domains == name], detection_counts[domains == name]) for name in np.unique(domains)
    }
    diagonal = np.array([0, max(object_counts.max(), detection_counts.max())])
    return build_chart(
        "Objects counted in each image", "true objects", series | {"exact": (diagonal, diagonal)}, is_scatter=True
    )


def build_feature_charts(projections: Projections) -> list[Chart]:
    charts = []
    for level, by_domain in projections.items():
        origin = np.concatenate(list(by_domain.values())).min(0)
        series = {domain: tuple((points - origin).T) for domain, points in by_domain.items()}
        charts.append(build_chart(f"{level.capitalize()}-level features", "first component", series, is_scatter=True))
    return charts


def build_training_charts(epochs: list[dg.Json]) -> list[Chart]:
    # Formats 1 and 2 logged only each epoch's means.
    points = [point for entry in epochs for point in entry.get("curve") or [entry | entry["losses"]]]

    def collect_series(names: list[str]) -> dict[str, tuple[list[float], list[float]]]:
        rows = {name: [point for point in points if name in point] for name in names}
        return {
            name: ([row["step"] for row in rows[name]], [row[name] for row in rows[name]])
            for name in names
            if rows[name]
        }

    charts = []
    for title, is_dg in [("Detection losses", False), ("DG losses", True)]:
        if series := collect_series([name for name in epochs[-1]["losses"] if (name in dg.TERMS) == is_dg]):
            charts.append(build_chart(title, "step", series))
    if len(epochs) > 1:
        validation = [entry["step"] for entry in epochs], [entry["val_map50"] for entry in epochs]
        charts.append(build_chart("Validation", "step", {"mAP50": validation}, y_max=1))
    if series := collect_series(["image_accuracy", "instance_accuracy"]):
        series["chance"] = [0, epochs[-1]["step"]], [epochs[-1]["chance"]] * 2
        charts.append(build_chart("Discriminator accuracy", "step", series, y_max=1))
    return charts


def rank_images(reported: Matches) -> tuple[list[int], list[int]]:
    """Figs. 6 and 7: return the indices of the images with the highest accuracy, and of those with the most errors."""
    object_counts, detection_counts, hit_counts = reported.count_per_image()
    accuracy = hit_counts / (object_counts + detection_counts - hit_counts).clip(min=1)
    ranked = [int(i) for i in np.lexsort((-object_counts, -accuracy)) if object_counts[i] or detection_counts[i]]
    error_counts = object_counts + detection_counts - 2 * hit_counts
    return ranked[:3], sorted(ranked, key=error_counts.item)[::-1][:3]


def draw_example(record: datasets.Record, index: int, reported: Matches) -> tuple[str, str]:
    """Return the image as a JPEG in base 64, and its caption."""
    truth, detections = reported.truth.boxes, reported.detections
    in_image = (detections.image == index) & reported.is_counted[:, 0]
    hits, false = (detections.select(in_image & (reported.is_hit[:, 0] == is_hit)) for is_hit in (True, False))
    missed = truth.select((truth.image == index) & (truth.value == ORDINARY) & ~reported.is_found[:, 0])
    captions = list_captions(reported.truth.classes)
    marks = []
    for boxes, colour in [(hits, TRUE_COLOUR), (missed, MISSED_COLOUR), (false, FALSE_COLOUR)]:
        for box, label, score in zip(boxes.get_corners(), boxes.label, boxes.value, strict=True):
            marks.append(
                Mark(box, colour, captions[label] if boxes is missed else f"{captions[label]} {score:.2f}".strip())
            )
    jpeg = io.BytesIO()
    draw_marks(datasets.read_image(record.path), marks, 512).save(jpeg, "JPEG", quality=82)
    counts = f"{len(hits.image)} true, {len(false.image)} false, {len(missed.image)} missed"
    caption = f"{record.domain}, {record.path.name}: {counts}"
    return base64.b64encode(jpeg.getvalue()).decode(), caption
