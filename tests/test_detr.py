"""examples/dg_detr.py, on a tiny DETR of the published form."""

import importlib
import json
import sys

import pytest
import torch
from pytest import approx

import dg_common as dg
from dg_support.reports.comparison import compare_runs
from test_dg import ROOT, make_batch, read_log, read_outcome, require_module
from tests.helpers import run_interrupted, write_yolo_domain

NAMES = ["N/A", "weed", "person", "car", "bus"]


@pytest.fixture(scope="module")
def detr():
    require_module("transformers"), require_module("timm"), require_module("scipy")
    sys.path.insert(0, str(ROOT / "examples"))  # before an installed copy
    return importlib.import_module("dg_detr")


@pytest.fixture(scope="module")
def published(detr, tmp_path_factory):
    """The stock model, and its --weights."""
    transformers = detr.transformers
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=6, id2label=dict(enumerate(NAMES)), **sizes)
    torch.manual_seed(0)
    stock = transformers.DetrForObjectDetection(config).eval()
    for parameter in stock.parameters():  # so that the queries differ
        parameter.data += 0.3 * torch.randn_like(parameter)
    stock.save_pretrained(directory := tmp_path_factory.mktemp("detr"))
    return stock, f"hf:{directory}"


def test_known_classes_keep_their_logits(detr, published):
    stock, weights = published
    initial_weights = detr.read_weights(weights, "small").match_classes(["Car", "pod", "person"])
    detector = detr.build_detector(3, image_size=64, weights=initial_weights).eval()
    images = torch.rand(1, 3, 64, 96)
    _, logits, boxes = detector.run_network(images, torch.tensor([[64, 96]]))
    expected = stock(detector.transform.normalize(images[0])[None])
    torch.testing.assert_close((logits, boxes), (expected.logits, expected.pred_boxes), atol=1e-3, rtol=1e-3)
    assert detector.assign_class_rows().tolist() == [3, 0, 2]


def test_stem_is_frozen_unless_the_checkpoint_trained_it(detr, published, tmp_path):
    config = detr.transformers.DetrConfig.from_pretrained(published[1].removeprefix("hf:"))
    config.backbone_config = detr.transformers.TimmBackboneConfig(backbone="resnet10t", out_indices=[4])
    detr.transformers.DetrForObjectDetection(config).save_pretrained(tmp_path)
    state = detr.read_weights(f"hf:{tmp_path}", "small").state

    def list_frozen_layers():
        parameters = detr.build_detector(2, weights=state).named_parameters()
        return {name.split(".")[4] for name, parameter in parameters if not parameter.requires_grad}

    assert list_frozen_layers() == {"conv1", "layer1"}
    state["description"] = torch.tensor(list(config.to_json_string().encode()), dtype=torch.uint8)  # as in format 4
    assert list_frozen_layers() == set()


def test_losses_match_detr(detr, published):
    stock, weights = published
    model = detr.DGDETR(detr.build_detector(2, image_size=64, weights=weights), 3).eval()
    images, targets, _ = make_batch(boxes=(2, 0, 3))
    features = model.extract(images, targets)
    boxes = [detr.box_convert(target["boxes"] / 64, "xyxy", "cxcywh") for target in targets]
    labels = [
        {"class_labels": target["labels"] - 1, "boxes": image_boxes}
        for target, image_boxes in zip(targets, boxes, strict=True)
    ]
    assert dg.sum_losses(features.losses).item() == approx(
        stock(model.detector.transform(images)[0].tensors, labels=labels).loss.item(), rel=1e-3
    )
    assert [sorted(labels[labels > 0].tolist()) for labels in features.labels.split(features.counts)] == [
        [1, 2],
        [],
        [1, 1, 2],
    ]


def test_resume_predict_and_compare(detr, published, tiny_flags, tmp_path, monkeypatch):
    flags = [*tiny_flags, "--weights", published[1], "--blend", "0.5", "--out"]
    detr.main([*flags, tmp_path / "runs/dg"])
    detr.main([*flags, tmp_path / "runs/baseline", "--method", "baseline"])
    assert set(dg.TERMS) < read_log(tmp_path / "runs/dg")[0]["losses"].keys()
    assert "| detr dg | method | detr baseline |" in compare_runs([tmp_path / "runs"])
    run_interrupted(monkeypatch, detr, [*flags, tmp_path / "broken"])
    monkeypatch.setattr(detr, "read_weights", pytest.fail)  # a checkpoint needs no download
    detr.main(["--out", tmp_path / "broken", "--resume", "--device", "cpu"])
    assert read_outcome(tmp_path / "broken") == read_outcome(tmp_path / "runs/dg")

    checkpoint, image = tmp_path / "broken/best.pt", f"{tiny_flags[1]}/a/images/0.png"
    detr.main(["--checkpoint", checkpoint, "--predict", image, "--threshold", "0.01", "--out", tmp_path / "found"])
    count = json.loads((tmp_path / "found/detections.json").read_text())["images"][0]["count"]
    assert len(detr.load(checkpoint, threshold=0.01)([image])[0]["boxes"]) == count > 0


def test_unsupported_settings_are_refused(detr, published, tiny_flags, tmp_path, capsys):
    for flags, error in [
        (["--weights", "none"], "starts from a detector"),
        (["--weights", "imagenet", "--backbone", "resnet18"], "takes no --backbone"),
        (["--weights", published[1], "--alphas", "auto"], "no --alphas auto"),
    ]:
        with pytest.raises(SystemExit, match=error):
            detr.main([*tiny_flags, *flags, "--out", tmp_path / "run"])
    write_yolo_domain(tmp_path / "crowd/a", rows="\n".join(f"0 0.{n} .5 .1 .1" for n in range(1, 9)))
    detr.main(["--data", tmp_path / "crowd", *tiny_flags[4:], "--weights", published[1], "--out", tmp_path / "run"])
    assert "3 image(s) hold more objects than DETR's 6 queries" in capsys.readouterr().out
