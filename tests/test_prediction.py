"""Putting a checkpoint to work: --predict, load(), --data and --export."""

import csv
import io
import json
import os
import re
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from pytest import approx

import dg_common as dg
import dg_fcos
import dg_frcnn
import dg_yolov3
from dg_support.prediction.directory import PredictionWriter
from test_dg import (
    list_all_objects,
    require_module,
    write_file,
    write_image,
)
from tests.helpers import MARKUP_NAME, draw_scene, load_splits, read_metrics


def test_predict_writes_boxes_counts_and_pictures(tiny_flags, finished_run, tmp_path):
    images = shutil.copytree(Path(tiny_flags[1], "t&lt;/images"), tmp_path / "new/field")
    scored = json.loads((finished_run / "predictions.json").read_text())
    threshold = float(np.median([row["score"] for row in scored])) - 1e-4
    torch.save(torch.load(finished_run / "best.pt") | {"threshold": threshold}, tmp_path / "best.pt")
    flags = ["--checkpoint", str(tmp_path / "best.pt"), "--precision", "float32", "--image-size", "64", "--predict"]
    dg_fcos.main([*flags, str(images.parent), "--out", str(tmp_path / "out")])
    result = json.loads((tmp_path / "out/detections.json").read_text())
    rows = [row for row in scored if row["score"] > threshold]
    counts = [
        len(result["boxes"])
        for result in dg_fcos.load(flags[1], precision="float32", image_size=64)(sorted(images.iterdir()))
    ]
    assert 0 < sum(counts) <= len(rows)
    assert result["threshold"] == threshold and [entry["count"] for entry in result["images"]] == counts
    table = list(csv.reader(io.StringIO((tmp_path / "out/counts.csv").read_text())))
    assert table[0] == ["image", "total", f"'{MARKUP_NAME}", "weed"] and table[1][:2] == ["field/0.png", str(counts[0])]
    assert Image.open(tmp_path / "out/pictures/field/0.png.jpg").size == (100, 80)

    dg_fcos.main([*flags, str(images / "0.png"), "--threshold", "0", "--out", str(tmp_path / "one")])
    first = scored[0]
    name, label, score, x1, y1, x2, y2 = (tmp_path / "one/detections.csv").read_text().splitlines()[1].split(",")
    assert (name, label) == ("0.png", [f"'{MARKUP_NAME}", "weed"][first["category_id"] - 1])
    assert [float(x1), float(y1), float(x2) - float(x1), float(y2) - float(y1)] == approx(first["bbox"], abs=0.11)
    assert float(score) == approx(first["score"], abs=1e-4)


def test_checkpoint_joins_classes_by_name(tiny_flags, finished_run, tmp_path):
    shutil.copytree(Path(tiny_flags[1], "t&lt;"), tmp_path / "data/far")
    write_file(tmp_path / "data/far/classes.txt", "zinnia\nWEED")
    dg_fcos.main(
        [
            "--checkpoint",
            f"{finished_run}/best.pt",
            "--data",
            f"{tmp_path}/data",
            "--out",
            f"{tmp_path}/out",
            "--precision",
            "float32",
            "--image-size",
            "64",
        ]
    )
    actual, reference = (
        json.loads((directory / "predictions.json").read_text()) for directory in (tmp_path / "out", finished_run)
    )
    assert {row["category_id"] for row in actual} == {1} and len(actual) == sum(
        row["category_id"] == 2 for row in reference
    )
    result = json.loads((tmp_path / "out/metrics.json").read_text())
    assert result["images"] == {"far": 3} and result["per_class"]["zinnia"] == 0


def test_checkpoint_keeps_its_target(tiny_flags, finished_run, tmp_path):
    dg_fcos.main(
        ["--checkpoint", f"{finished_run}/best.pt", *tiny_flags[:2], "--precision", "float32", "--out", str(tmp_path)]
    )
    assert read_metrics(tmp_path) | {"train_map50": 0, "probe": 0} == read_metrics(finished_run) | {
        "train_map50": 0,
        "probe": 0,
    }


def test_load_accepts_every_input_type(tiny_flags, finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path(tiny_flags[1], "a/images/0.png")
    image = Image.open(path)
    tensor = torchvision.transforms.functional.pil_to_tensor(image)
    detector = dg_fcos.load(finished_run / "best.pt", threshold=0.01, image_size=64)
    (alone,) = detector([path])
    *results, thin = detector([str(path), image, tensor, tensor / 255, np.array(image), image.resize((2000, 10))])
    for result in results:
        assert all(torch.equal(result[key], alone[key]) for key in ("boxes", "labels", "scores"))
    assert alone["names"] == [[MARKUP_NAME, "weed"][label - 1] for label in alone["labels"]] and not list(
        tmp_path.iterdir()
    )
    assert (thin["boxes"][:, 3] <= 10.01).all()
    assert torchvision.ops.box_iou(alone["boxes"], alone["boxes"]).triu(1).max() <= 0.6  # each object once
    with pytest.raises(ValueError, match="floats from 0 to 1"):
        detector([tensor.float()])


def test_threshold_lowers_score_floor(finished_run, tmp_path):
    saved = torch.load(finished_run / "best.pt")
    saved["detector"]["head.classification_head.cls_logits.bias"] -= 3
    torch.save(saved, tmp_path / "timid.pt")
    (result,) = dg_fcos.load(tmp_path / "timid.pt", threshold=0.001, scale=1)([torch.rand(3, 64, 64)])
    assert result["scores"].min() < 0.1


def test_unreadable_files_are_skipped_and_output_reads_back(finished_run, tmp_path, monkeypatch):
    photos, long = tmp_path / "photos", "x" * 249 + ".png"
    for name in ("a.jfif", long, "c.png"):
        write_image(photos / name)
    os.truncate(photos / "c.png", 200), write_file(photos / "d.HEIC", "ftypheic"), write_file(photos / "notes.txt", "")
    Image.open(photos / "a.jfif").save(photos / "s.tif", save_all=True, append_images=[Image.new("RGB", (90, 70))])
    saved = torch.load(finished_run / "best.pt")
    torch.save(saved | {"classes": ["\u00e9pi", "\u9ea6\u7a57"]}, tmp_path / "best.pt")
    monkeypatch.chdir(photos)
    for out in (
        photos / "runs/predict-1",
        photos / "runs/predict-2",
    ):  # the first's pictures are not images to the second
        with pytest.raises(SystemExit, match=r"2 input\(s\) could not be read"):
            dg_fcos.main(["--checkpoint", tmp_path / "best.pt", "--predict", ".", "--threshold", "0.05"])
        result = json.loads((out / "detections.json").read_text())
        assert [entry["image"] for entry in result["images"]] == ["a.jfif", "s.tif#1", "s.tif#2", long]
        assert sorted(entry["image"] for entry in result["skipped"]) == ["c.png", "d.HEIC"]
    assert (
        len(list((out / "pictures").iterdir())) == 4
        and (out / "legend.txt").read_text() == "1: \u00e9pi\n2: \u9ea6\u7a57\n"
    )
    read_back = list_all_objects(load_splits(out))
    assert read_back["a.jfif"] == [(entry["class"], *entry["box"]) for entry in result["images"][0]["objects"]] != []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_keeps_finished_images(tiny_flags, finished_run, tmp_path, monkeypatch, number):
    add_prediction, calls = PredictionWriter.add_prediction, iter([True, True])

    def add_then_signal(*args):
        if not next(calls, False):
            signal.raise_signal(number)
        return add_prediction(*args)

    monkeypatch.setattr(PredictionWriter, "add_prediction", add_then_signal)
    with pytest.raises(SystemExit, match=str(128 + number)):
        dg_fcos.main(["--checkpoint", finished_run / "best.pt", "--predict", tiny_flags[1], "--out", tmp_path])
    for name in ("detections.json", "annotations.coco.json"):
        assert len(json.loads((tmp_path / name).read_text())["images"]) == 2
    assert len((tmp_path / "counts.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize(("script", "backbone"), [(dg_fcos, "test_convnext"), (dg_frcnn, None), (dg_yolov3, None)])
def test_onnx_matches_predictor_at_any_size(script, backbone, tiny_flags, tmp_path):
    require_module("onnx"), require_module("timm")
    script.main([*tiny_flags, *(["--backbone", backbone] if backbone else []), "--out", tmp_path])
    sizes = [(80, 64), (64, 100), (128, 64)]
    if script is not dg_frcnn:  # runtimes round a scaled image differently, which reorders its untrained proposals
        sizes += [(100, 80), (150, 333), (50, 40)]
    images = [Image.open(Path(tiny_flags[1], "a/images/0.png")).resize(size) for size in sizes]
    options = {"precision": "float32", "image_size": 64}
    scores = script.load(tmp_path / "best.pt", threshold=0, **options)(images[:1])[0]["scores"]
    for threshold in (scores[5:7].mean().item(), 0.999):
        script.main(["--checkpoint", tmp_path / "best.pt", "--threshold", threshold, "--export", tmp_path / "m.onnx"])
        session = require_module("onnxruntime").InferenceSession(tmp_path / "m.onnx")
        metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
        assert metadata["classes"] == [MARKUP_NAME, "weed"] and metadata["threshold"] == threshold
        results = script.load(tmp_path / "best.pt", threshold=threshold, **options)(images)
        assert len(results[0]["boxes"]) == (0 if threshold == 0.999 else 6)
        for image, actual in zip(images, results, strict=True):
            boxes, labels, detections = session.run(None, {"image": np.float32(image).transpose(2, 0, 1) / 255})
            reference = np.column_stack([boxes, labels, detections])
            table = np.column_stack([actual["boxes"], actual["labels"], actual["scores"]])
            for one, other in [(reference, table), (table, reference)]:
                for row in one[one[:, 5] > threshold + 0.002]:  # rounding may carry one across the threshold
                    assert abs(other - row).max(1).min() < 0.1
            assert abs(len(reference) - len(table)) <= 1 and (threshold < 0.999 or not len(reference))


def test_validation_summary_and_video_advice(trained_run, farm_directory, tmp_path, capsys):
    dg_fcos.main(
        ["--checkpoint", trained_run / "best.pt", "--predict", farm_directory / "coast", "--out", tmp_path / "out"]
    )
    assert re.search(r"8 resized as in training\n16 objects in 8.*\n.* 4 objects, too few", capsys.readouterr().out)
    assert json.loads((tmp_path / "out/annotations.coco.json").read_text())["licenses"] == []
    for source in (write_file(tmp_path / "clips/a.MP4", "x"), tmp_path / "clips"):
        with pytest.raises(SystemExit, match=r"a\.MP4.*extract their frames"):
            dg_fcos.main(["--checkpoint", trained_run / "best.pt", "--predict", source, "--out", tmp_path / "none"])


def test_load_with_fp32_precision_set(trained_run, farm_directory, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    assert sorted(dg_fcos.load(trained_run / "best.pt")([farm_directory / "coast/0.png"])[0]["names"]) == [
        "leaf",
        "pod",
    ]


def test_fixed_shape_export_is_refused(trained_run, tmp_path, monkeypatch):
    require_module("onnx")
    forward = torch.nn.LayerNorm.forward
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda norm, x: forward(norm, x).reshape(*map(int, x.shape)))
    with pytest.raises(SystemExit, match="cannot be exported for images of any size"):
        dg_fcos.main(["--checkpoint", trained_run / "best.pt", "--export", tmp_path / "m.onnx"])
    assert not list(tmp_path.iterdir())


def test_call_options_and_streaming(trained_run, farm_directory):
    detector, path = dg_fcos.load(trained_run), farm_directory / "coast/0.png"
    assert [len(result["names"]) for result in detector(path.parent)] == [2] * 8
    assert detector(path, classes=["Pod"])[0]["names"] == ["pod"] and not detector(path, threshold=1)[0]["names"]
    with pytest.raises(dg.InputError, match="has no weed"):
        detector(path, classes=["weed"])
    buffer = np.zeros((64, 64, 3), np.uint8)

    def decode_frames():  # without end, into one buffer
        while True:
            for count in range(3):
                buffer[:] = draw_scene(count, object_count=count)[0]
                yield buffer

    results = detector.stream(decode_frames())
    assert [len(next(results)["names"]) for _ in range(6)] == [0, 1, 2] * 2


def test_predict_omits_nothing_silently_and_selects_classes(trained_run, farm_directory, tmp_path):
    images = shutil.copytree(farm_directory / "coast", tmp_path / "images/south")
    write_file(images / "counts.csv", "plot,count"), write_file(images / "detections.csv", "plot")
    (images / "huge.bmp").write_bytes(b"BM" + struct.pack("<IIIIiiHH24x", 0, 0, 54, 40, 60000, 60000, 1, 24))
    with pytest.raises(SystemExit, match="1 input"):
        dg_fcos.main(
            ["--checkpoint", trained_run, "--predict", images.parent, "--classes", "pod", "--out", tmp_path / "out"]
        )
    assert (tmp_path / "out/counts.csv").read_text().split() == [
        "image,total,pod",
        *(f"south/{n}.png,1,1" for n in range(8)),
    ]
    assert "huge.bmp" in (tmp_path / "out/skipped.csv").read_text()


def test_int8_export_keeps_the_objects(trained_run, tmp_path, capsys):
    require_module("onnxruntime")
    dg_fcos.main(["--checkpoint", trained_run, "--export", tmp_path / "m.onnx", "--int8"])
    assert float(re.search(r"times the speed; mAP50 (\S+)", capsys.readouterr().out)[1]) > 95
    assert "QuantizeLinear" in {node.op_type for node in require_module("onnx").load(tmp_path / "m.onnx").graph.node}
    session = require_module("onnxruntime").InferenceSession(tmp_path / "m.onnx")
    assert sorted(session.run(None, {"image": np.float32(draw_scene(1)[0]).transpose(2, 0, 1) / 255})[1]) == [1, 2]
