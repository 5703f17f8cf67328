"""Initial weights, other backbones, and what makes the networks faster."""

import json
import re
import struct
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image
from pytest import approx
from torch import nn

import dg_common as dg
import dg_fcos
import dg_frcnn
import dg_yolov3
import evaluate
from test_dg import are_equal, build_small_model, every_script, make_batch, require_module, write_file


@pytest.mark.parametrize(
    ("script", "builder"),
    [(dg_fcos, "fcos_resnet50_fpn"), (dg_frcnn, "fasterrcnn_resnet50_fpn")],
    ids=["fcos", "frcnn"],
)
def test_checkpoint_loads_into_torchvision(script, builder, tiny_flags, tmp_path, monkeypatch):
    monkeypatch.setattr("dg_support.training.finish_run", lambda *_: None)  # the probe is slow at full size
    flags = [*tiny_flags, "--sources", "a,b", "--size", "full", "--max-steps", "1", "--lr", "3e-4", "--scale", "0.8"]
    script.main([*flags, "--out", tmp_path])
    saved = torch.load(tmp_path / "best.pt", weights_only=True)
    plain = getattr(torchvision.models.detection, builder)
    plain = plain(weights_backbone=None, num_classes=len(saved["classes"]) + 1, min_size=64, max_size=128)
    plain.load_state_dict(saved["detector"])
    name = json.loads((tmp_path / "ground_truth.json").read_text())["images"][0]["file_name"]
    image = Image.open(Path(tiny_flags[1], name)).resize((80, 64), Image.Resampling.BILINEAR)
    (detections,) = plain.eval()([torchvision.transforms.functional.to_tensor(image)])
    actual = [row for row in json.loads((tmp_path / "predictions.json").read_text()) if row["image_id"] == 1]
    actual.sort(key=lambda row: -row["score"])
    assert len(actual) >= 3 and [row["category_id"] for row in actual[:3]] == detections["labels"][:3].tolist()
    for row, (x1, y1, x2, y2), score in zip(
        actual[:3], (detections["boxes"] / 0.8).tolist(), detections["scores"].tolist(), strict=False
    ):
        assert [*row["bbox"], row["score"]] == approx([x1, y1, x2 - x1, y2 - y1, score], abs=0.02)
    for path in tmp_path.glob("*.pt"):
        path.unlink()  # they are large


@every_script
def test_timm_backbone_trains_and_reloads_offline(script, tiny_flags, tmp_path, monkeypatch):
    timm = require_module("timm")
    create, downloads = timm.create_model, []

    def create_offline(name, pretrained=False, **options):
        downloads.append(pretrained)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", create_offline)
    name = {dg_fcos: "test_convnext", dg_frcnn: "test_resnet", dg_yolov3: "test_vit"}[script]
    script.main([*tiny_flags, "--backbone", name, "--weights", "imagenet", "--out", tmp_path / "run"])
    rates = {
        group["initial_lr"] for group in torch.load(tmp_path / "run/last.pt")["trainer"]["optimizer"]["param_groups"]
    }
    assert min(rates) == approx(3e-4) and len(rates) == 3
    script.main(["--checkpoint", tmp_path / "run/best.pt", "--precision", "float32", "--out", tmp_path / "again"])
    assert (tmp_path / "run/predictions.json").read_text() == (tmp_path / "again/predictions.json").read_text()
    assert downloads.count(True) == 1
    with pytest.raises(SystemExit, match=r"--backbone nonesuch: Unknown model"):
        script.main([*tiny_flags, "--backbone", "nonesuch", "--out", tmp_path / "refused"])


@every_script
def test_fine_tuning_joins_classes_by_name(script):
    def build_joined(classes, start):
        return script.build_detector(len(classes), "small", 64, start.match_classes(classes)).eval()

    model = build_small_model(script)
    for norm in dg.get_batch_norms(model):
        norm.momentum = 1
    model.extract(*make_batch()[:2])  # with statistics that fit, no two scores are equal
    old = model.detector.eval()
    for name, parameter in old.named_parameters():
        if re.search("cls_logits|box_predictor|output", name):
            nn.init.normal_(parameter, std=0.05)
    if script is dg_fcos:
        old.head.classification_head.cls_logits.bias.data[0] = -100  # as in every FCOS that we build
    start = dg.InitialWeights("initial", old.state_dict(), ["ear", "weed"])
    swapped = build_joined(["WEED", "ear"], start)
    image = torch.rand(3, 64, 64)
    (before,), (after,) = old([image]), swapped([image])
    kept = before["labels"] > 0
    torch.testing.assert_close(after["boxes"][after["labels"] > 0][:5], before["boxes"][kept][:5])
    assert torch.equal(after["labels"][after["labels"] > 0][:5], 3 - before["labels"][kept][:5]) and kept.sum() >= 5

    grown = dg.InitialWeights(
        "initial", build_joined(["pod", "weed", "ear"], start).state_dict(), ["pod", "weed", "ear"]
    )
    back = build_joined(["ear", "weed"], grown).state_dict()
    assert are_equal(back, old.state_dict())


@pytest.mark.parametrize(
    ("script", "size", "builder"),
    [
        (dg_fcos, "full", "fcos_resnet50_fpn"),
        (dg_frcnn, "full", "fasterrcnn_resnet50_fpn"),
        (dg_frcnn, "small", "fasterrcnn_mobilenet_v3_large_fpn"),
    ],
    ids=["fcos", "frcnn", "mobilenet"],
)
def test_coco_classes_keep_stock_outputs(script, size, builder, monkeypatch):
    torch.manual_seed(0)
    stock = getattr(torchvision.models.detection, builder)(weights_backbone=None, min_size=96, max_size=96)
    image = torch.rand(3, 96, 96)
    for norm in dg.get_batch_norms(stock):
        norm.momentum, norm.eps = 1, 1e-30 if builder == "fasterrcnn_resnet50_fpn" else norm.eps
    stock.backbone(torch.randn(4, 3, 96, 96))  # gives the norms statistics that fit
    published = {name: value.clone() for name, value in stock.state_dict().items() if value.ndim}
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    weights = script.read_weights("coco", size).match_classes(["Traffic_Light", "pod", "car"])
    actual = script.build_detector(3, size, 96, weights)

    def capture_outputs(detector, labels):
        caught = []
        head = detector.head if script is dg_fcos else detector.roi_heads.box_predictor
        head.register_forward_hook(lambda *given: caught.append(given[2]))
        detector.eval()([image])
        if script is dg_fcos:
            return caught[0]["cls_logits"][..., labels], caught[0]["bbox_regression"]
        logits, offsets = (x[:3] for x in caught[0])
        return logits[:, [0, *labels]], offsets.unflatten(1, (-1, 4))[:, labels]

    torch.testing.assert_close(capture_outputs(actual, [1, 3]), capture_outputs(stock, [10, 3]), atol=2e-3, rtol=2e-3)


def test_yolov3_coco_classes_keep_outputs(tmp_path, monkeypatch):
    build = dg_yolov3.build_detector
    monkeypatch.setattr(
        dg_yolov3, "build_detector", lambda classes, size, *args, **options: build(classes, "small", *args, **options)
    )
    stock = build(80, "small", weights="none").eval()
    values = torch.cat([tensor.detach().flatten() for tensor in dg_yolov3.list_darknet_tensors(stock)])
    (tmp_path / "yolov3.weights").write_bytes(struct.pack("<iiiq", 0, 2, 0, 0) + values.numpy().tobytes())
    monkeypatch.setattr(dg_yolov3, "download_darknet_file", lambda *_: tmp_path / "yolov3.weights")
    actual = build(3, "small", 64, dg_yolov3.read_weights("coco", "full").match_classes(["stop sign", "pod", "car"]))
    batch = torch.rand(1, 3, 64, 64), torch.tensor([[64, 64]])
    for output, reference in zip(actual.eval().run_network(*batch)[2], stock.run_network(*batch)[2], strict=True):
        torch.testing.assert_close(output[..., [0, 1, 2, 3, 4, 5, 7]], reference[..., [0, 1, 2, 3, 4, 5 + 11, 5 + 2]])


@every_script
def test_weights_file_loads_or_is_named(script, tiny_flags, tmp_path, capsys):
    require_module("safetensors.torch").save_file(
        script.build_detector(5, "small", 64, "none").state_dict(), tmp_path / "five.safetensors"
    )
    script.main(
        [*tiny_flags, "--weights", tmp_path / "five.safetensors", "--max-steps", "1", "--out", tmp_path / "run"]
    )
    assert "for another number of classes" in capsys.readouterr().out
    (
        write_file(tmp_path / "page.pt", "<html>"),
        torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "other.pt"),
    )
    for name in ("page.pt", "other.pt", "absent.pt"):
        with pytest.raises(SystemExit, match=name):
            script.main([*tiny_flags, "--weights", tmp_path / name, "--out", tmp_path / "refused"])


@every_script
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_folded_norms_change_only_rounding(script, dtype, tolerance):
    model = build_small_model(script)
    model.extract(*make_batch()[:2])  # moves the statistics
    detector = model.detector.eval()
    checkpoint = {"detector": detector.state_dict(), "classes": ["a", "b"], "threshold": 0.5}
    checkpoint |= {"class_thresholds": {}, "class_groups": {}}
    predictor = evaluate.Predictor(detector, checkpoint, dg.Config(precision=str(dtype).removeprefix("torch.")))
    fast = predictor.network
    x = torch.rand(1, 3, 64, 64)
    exact = detector.backbone(x)["1"]
    with dg.set_precision(predictor.device, dtype):
        rounded = fast.backbone(x)["1"]
    assert (
        (exact - rounded).norm() < tolerance * exact.norm()
        and not dg.get_batch_norms(fast)
        and dg.get_batch_norms(detector)
    )
    assert predictor.detect_batch([(255 * x[0]).byte()], 0)[0].boxes.dtype == torch.float32
