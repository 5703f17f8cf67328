"""The settings that are worked out from the data."""

from pathlib import Path

import numpy as np
import pytest

import datasets
import dg_common as dg
import dg_fcos
import dg_frcnn
import dg_yolov3
from dg_support.sizes import infer_missing_settings
from test_dg import parse_config


def build_records(count, size, domain="a", **sides):
    boxes = np.float32([[0, 0, side, side] for side in sides.values()])
    no = np.zeros(len(boxes), bool)
    return [datasets.Record(Path(), domain, size, b"", "", boxes, list(sides), no, no) for _ in range(count)]


def derive_config(records, *flags, script=dg_fcos):
    return infer_missing_settings(parse_config(script, "--data", "farms", *flags), records)


@pytest.mark.parametrize("script", [dg_fcos, dg_yolov3], ids=lambda script: script.__name__)
@pytest.mark.parametrize("size", ["small", "full"])
@pytest.mark.parametrize("side", [10, 150, 2700])
def test_derived_sizes_suit_objects(script, size, side, capsys):
    config = derive_config(build_records(50, (4000, 3000), ear=side), "--size", size, script=script)
    scaled = side * config.get_scale((4000, 3000))
    assert f"--crop {config.crop}" in capsys.readouterr().out and config.epoch_steps > 0
    assert 20 <= scaled <= (192 if size == "small" else 640)
    assert config.crop >= 2 * scaled if config.crop else config.image_size <= 1024


def test_stray_boxes_do_not_change_sizes():
    clean = build_records(200, (512, 512), ear=40)
    stray = build_records(3, (512, 512), eer=3) + build_records(2, (512, 512), field=500)
    assert (
        derive_config(clean + stray, "--size", "small").image_size == derive_config(clean, "--size", "small").image_size
    )


def test_incompatible_class_sizes_are_refused():
    records = build_records(30, (640, 640), leaf=440, spot=10)
    with pytest.raises(dg.InputError, match=r"both spot and leaf.*44 times.*--size full.*--classes"):
        derive_config(records, "--size", "small")
    config = derive_config(records, "--size", "full")
    assert 10 * config.get_scale((640, 640)) >= 20 and config.crop > 440 * config.get_scale((640, 640))
    assert derive_config(records, "--size", "small", "--image-size", "256").image_size == 256


def test_rare_large_class_fits_crop():
    records = build_records(400, (640, 640), spot=30) + build_records(12, (640, 640), leaf=200)
    config = derive_config(records, "--size", "small")
    assert config.crop > 200 * config.get_scale((640, 640)) and 30 * config.get_scale((640, 640)) >= 24


@pytest.mark.parametrize(("side", "scale"), [(40, 1), (160, 0.25)], ids=["stitched", "sharper"])
@pytest.mark.parametrize("others", ["a", "abc"])
def test_source_with_larger_images_keeps_object_size(side, scale, others):
    records = [record for domain in others for record in build_records(20, (512, 512), domain, ear=40)]
    config = derive_config(records + build_records(20, (2048, 2048), "large", ear=side), "--size", "small")
    assert (config.get_scale((512, 512), "a"), config.get_scale((2048, 2048), "large")) == (1, scale)


def test_explicit_default_optimizer_keeps_backbone_rate():
    flags = ["--data", "farms", "--backbone", "convnext_tiny"]
    assert parse_config(dg_frcnn, *flags).lr == parse_config(dg_frcnn, *flags, "--optimizer", "adamw").lr == 1e-4
    assert parse_config(dg_frcnn, *flags, "--optimizer", "sgd").lr == 2e-3
