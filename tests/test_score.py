"""Scoring another detector's file."""

import json
import math

import pytest

import evaluate
from test_dg import build_coco, write_file

BOXES = {1: [10, 10, 30, 30], 2: [60, 60, 30, 30]}
GOOD = [{"image_id": i, "category_id": c, "bbox": box, "score": 0.9} for i in (0, 1) for c, box in BOXES.items()]


def write_files(directory, change):
    rows = [(row["image_id"], row["category_id"], row["bbox"]) for row in GOOD]
    truth = write_file(directory / "truth.json", build_coco(["a", "b"], rows, {0: "unused", 1: "ear", 2: "weed"}))
    return truth, write_file(directory / "found.json", [row | change(row) for row in GOOD])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda row: {"bbox": [*row["bbox"][:2], row["bbox"][0] + 30, row["bbox"][1] + 30]}, "corners"),
        (lambda row: {"bbox": [row["bbox"][0] + 15, row["bbox"][1] + 15, 30, 30]}, "centre"),
        (lambda row: {"bbox": [value / 100 for value in row["bbox"]]}, "fractions"),
        (lambda row: {"score": 90}, "per cent"),
        (lambda row: {"category_id": row["category_id"] - 1}, "counted from 0"),
        (lambda row: {"image_id": 5}, "entry 1: image_id 5 is not listed"),
        (lambda row: {"score": "0.9"}, "entry 1: score is '0.9'"),
        (lambda row: {"score": math.nan}, "entry 1: score is nan"),
        (lambda row: {"bbox": [1, 2, 3]}, r"entry 1: bbox is \[1, 2, 3\]"),
    ],
)
def test_likely_cause_is_named(tmp_path, change, error):
    with pytest.raises(SystemExit, match=rf"found\.json.*{error}"):
        evaluate.main(["score", *write_files(tmp_path, change)])


def test_text_ids_and_swapped_files(tmp_path, capsys):
    paths = write_files(tmp_path, lambda row: {key: str(row[key]) for key in ("image_id", "category_id")})
    evaluate.main(["score", *paths, "--json"])
    assert json.loads(capsys.readouterr().out)["map50"] == 1
    with pytest.raises(SystemExit, match="ground truth first"):
        evaluate.main(["score", *paths[::-1]])


def test_images_and_classes_are_joined_by_name(tmp_path, capsys):
    truth = write_file(
        tmp_path / "truth.json",
        build_coco(["a.png", "b.png"], [(0, 1, BOXES[1]), (1, 2, BOXES[2])], {1: "ear", 2: "weed"}),
    )
    results = build_coco(["b.png", "a.png"], [(1, 2, BOXES[1]), (0, 1, BOXES[2])], {1: "weed", 2: "Ear"})
    results["annotations"] = [row | {"score": 0.9} for row in results["annotations"]]
    rows = [
        row | {"file_name": results["images"][row["image_id"]]["file_name"], "category_id": 3 - row["category_id"]}
        for row in results["annotations"]
    ]
    for content in (results, rows):
        evaluate.main(["score", truth, write_file(tmp_path / "results.json", content), "--json"])
        assert json.loads(capsys.readouterr().out)["map50"] == 1
