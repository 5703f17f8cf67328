"""Classes across sites, and fine-tuning."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

import datasets
import dg_common as dg
import dg_fcos
import dg_yolov3
import evaluate
from datasets import count_classes
from dg_support.data.classes import find_sided_classes
from evaluate import CountingRule
from test_dg import parse_config, write_file
from tests.helpers import FARM_FLAGS, draw_farm, load_splits, write_yolo_domain

ROWS = "0 .2 .2 .2 .2\n1 .5 .5 .2 .2\n2 .8 .8 .2 .2"


@pytest.fixture
def exports(tmp_path):
    write_yolo_domain(tmp_path / "data/a", rows=ROWS, names="motorbike\nroad\nfire truck")
    write_yolo_domain(tmp_path / "data/b", rows=ROWS, names="motorcycle\ncar\nFire_Truck")
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        (None, {"car": 3, "fire truck": 6, "motorbike": 3, "motorcycle": 3, "road": 3}),
        ("car, motorbike=motorcycle", {"car": 3, "motorcycle": 6}),
        ("motorbike=motorcycle,road=,*", {"car": 3, "fire truck": 6, "motorcycle": 6}),
        ("CAR=vehicle,fire-truck=Vehicle", {"Vehicle": 9}),
    ],
)
def test_class_flag_selects_renames_and_merges(exports, flag, expected):
    data = load_splits(exports, classes=flag)
    assert count_classes(data.records) == expected and data.classes == list(expected)


def test_trailing_sign_distinguishes_classes(tmp_path):
    write_yolo_domain(tmp_path / "a", rows=ROWS, names="A\nA-\nA+")
    assert load_splits(tmp_path).classes == ["A", "A+", "A-"]


def test_class_flag_is_saved_and_checked(exports, tmp_path, capsys):
    flags = ["--data", exports, *FARM_FLAGS, "--max-steps", "1", "--target", "a", "--classes"]
    for main in (dg_fcos.main, datasets.main):
        with pytest.raises(SystemExit, match="the data has no persn"):
            main(["--data", exports, "--classes", "car,persn", *(FARM_FLAGS if main is dg_fcos.main else [])])
    directory = dg_fcos.main([*flags, "motorbike=motorcycle,car", "--out", tmp_path / "run"]).folder
    write_yolo_domain(tmp_path / "new/c", rows=ROWS, names="Motorbike\nroad\nsky")
    scored = dg_fcos.main(
        ["--checkpoint", directory / "best.pt", "--data", tmp_path / "new", "--out", tmp_path / "out"]
    )
    assert list(scored.metrics["per_class"]) == ["motorcycle"]
    capsys.readouterr()
    evaluate.main(
        [
            "score",
            directory / "ground_truth.json",
            directory / "predictions.json",
            "--json",
            "--classes",
            "motorcycle=bike",
        ]
    )
    assert list(json.loads(capsys.readouterr().out)["per_class"]) == ["bike"]


def test_unlisted_class_is_unlabelled_and_still_counted(tmp_path, capsys):
    for name in ("north", "south", "east", "coast"):
        draw_farm(tmp_path / "data" / name, labelled=(0,) if name in ("south", "east") else (0, 1))
    write_file(tmp_path / "data/south/classes.txt", "pod")
    flags = ["--data", tmp_path / "data", "--target", "coast", *FARM_FLAGS, "--epoch-steps", "100"]
    flags += ["--unlabelled", "east:leaf"]
    metrics = dg_fcos.main([*flags, "--out", tmp_path / "run"]).metrics
    assert re.search(r"does not label.*: 2\n  leaf in east\n  leaf in south", capsys.readouterr().out)
    assert metrics["counts"]["coast"]["leaf"]["recall"] == 1 and metrics["count_error"] == 0
    draw_farm(tmp_path / "new/west", labelled=(0,))
    write_file(tmp_path / "new/west/classes.txt", "pod")
    (tmp_path / "new/coast").symlink_to(tmp_path / "data/coast")
    scored = dg_fcos.main(
        ["--checkpoint", tmp_path / "run/best.pt", "--data", tmp_path / "new", "--out", tmp_path / "out"]
    )
    assert list(scored.metrics["counts"]["west"]) == ["pod"] and scored.metrics["count_error"] <= 0.25


def test_domain_without_objects(trained_run, farm_directory, tmp_path, capsys):
    data = shutil.copytree(farm_directory, tmp_path / "data")
    draw_farm(data / "ridge", object_count=0)
    assert "ridge" in load_splits(data).domains
    flags = ["--checkpoint", trained_run / "best.pt", "--data", data, "--target", "ridge", "--out", tmp_path / "out"]
    metrics = dg_fcos.main(flags).metrics
    assert metrics["map50"] is None and metrics["count_error"] == 0 and "0.00 false alarms" in capsys.readouterr().out


def test_fine_tuning_keeps_classes_and_blends_weights(trained_run, farm_directory, tmp_path, capsys):
    draw_farm(tmp_path / "site", object_count=1, images=6)
    write_file(tmp_path / "site/classes.txt", "pod")
    flags = ["--weights", trained_run / "best.pt", "--data", tmp_path / "site"]
    assert (parse_config(dg_fcos, *flags).size, parse_config(dg_fcos, *flags).image_size) == ("small", 64)
    directory = dg_fcos.main([*flags, "--max-steps", "10", "--out", tmp_path / "run"]).folder
    printed = capsys.readouterr().out
    assert "which the model keeps: 1\n  leaf" in printed
    before, after, last = (
        torch.load(path) for path in (trained_run / "best.pt", directory / "best.pt", directory / "last.pt")
    )
    assert after["classes"] == ["leaf", "pod"] and after["threshold"] == before["threshold"]
    name = "head.regression_head.bbox_reg.weight"
    tuned = last["trainer"]["model"][f"detector.{name}"]
    torch.testing.assert_close(after["detector"][name], (before["detector"][name] + tuned) / 2)
    assert not torch.equal(tuned, before["detector"][name])

    old_sites = ["--checkpoint", directory / "best.pt", "--data", farm_directory, "--target", "north,south"]
    metrics = dg_fcos.main([*old_sites, "--out", tmp_path / "old"]).metrics
    assert metrics["split"] == "val" and metrics["images"] == {"north": 1, "south": 1} and metrics["map50"] > 0.9
    with pytest.raises(SystemExit, match="--size full contradicts"):
        dg_fcos.main([*flags, "--size", "full"])


def test_listed_class_without_boxes_is_absent_not_unlabelled(tmp_path):
    draw_farm(tmp_path / "north"), draw_farm(tmp_path / "south", object_count=1)
    assert load_splits(tmp_path).unlabelled == {}
    assert load_splits(tmp_path, unlabelled="South:leaf").get_labelled_mask("south") == [False, True]


@pytest.mark.parametrize("names", [["1-12", "11-2"], ["K", "k"]])
def test_names_that_one_file_lists_apart_stay_distinct(tmp_path, names):
    write_yolo_domain(tmp_path / "a", names="\n".join(names))
    assert count_classes(load_splits(tmp_path).records) == dict.fromkeys(names, 3)


def test_merged_spellings_are_printed(exports):
    assert "Fire_Truck = fire truck" in load_splits(exports).format_summary()


def test_sided_class_names_disable_flipping(tiny_flags, tmp_path, capsys):
    names = ["leftover", "TurnLeft", "hand_L", "hand_R", "vitamin R", "upright"]
    assert find_sided_classes(names) == ["TurnLeft", "hand_L", "hand_R"]
    for flags, expected in [([], False), (["--flip"], True)]:
        flags += ["--classes", "weed=left weed", "--max-steps", "1", "--out", tmp_path / str(expected)]
        directory = dg_yolov3.main([*tiny_flags, *flags]).folder
        assert dg.read_run_metadata(directory)["settings"]["flip"] == expected
        assert ("are not flipped" in capsys.readouterr().out) != expected


def test_nested_objects_of_grouped_classes_are_both_reported(trained_run):
    detector = dg_fcos.load(trained_run)
    boxes = torch.tensor([[0.0, 0, 20, 40], [0, 4, 20, 36]])
    detections = dg.Detections(boxes, torch.tensor([1, 2]), torch.tensor([0.9, 0.8]), torch.zeros(2))
    assert detector.select_objects(detections, [0.5, 0.5]).labels.tolist() == [1]
    detector.rule = CountingRule(0.5, {}, {"pod": 1})
    assert detector.select_objects(detections, [0.5, 0.5]).labels.tolist() == [1, 2]


def test_class_below_the_minimum_f1_gets_no_threshold():
    boxes = np.array([[20 * n, 0, 20 * n + 10, 10] for n in range(9)])
    truth = evaluate.GroundTruth(evaluate.concatenate_boxes([([0], boxes[-1:], [0])]), ["a"], ["bicycle"])
    detections = evaluate.concatenate_boxes([([0] * 9, boxes, np.linspace(0.4, 0.2, 9))])
    assert evaluate.choose_threshold(truth, detections, ["bicycle"], CountingRule()) < 0.2
    assert evaluate.choose_threshold(truth, detections, ["bicycle"], CountingRule(), evaluate.MIN_CLASS_F1) is None
