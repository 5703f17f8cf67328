"""Tiles and the two readings of an image, with a mock detector whose result is known, and with a trained one."""

import re

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx
from torch import nn

import dg_common as dg
import dg_fcos
from dg_support.prediction.predictor import TilingPredictor
from tests.helpers import draw_farm, draw_scene


def find_squares(images, score_floor):
    """Detect white squares: with high scores at about 20 pixels, and none under 8."""
    results = []
    for image in images:
        white = torch.nn.functional.pad(image[0] > 127, (1, 1, 1, 1)).numpy()
        corners = np.argwhere(white[1:, 1:] & ~white[:-1, 1:] & ~white[1:, :-1]).tolist()
        boxes = [[x, y, x + white[y + 1, x + 1 :].argmin(), y + white[y + 1 :, x + 1].argmin()] for y, x in corners]
        boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).amin(1) >= 8]
        scores = 0.9 - 0.35 * ((boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt() / 20).log().abs()
        results.append(dg.Detections(boxes, torch.ones(len(boxes), dtype=torch.long), scores, torch.zeros(len(boxes))))
    return results


def draw_field(size, side):
    image, boxes = Image.new("RGB", size), []
    for y in range(side // 2, size[1] - side, 2 * side + side // 5):
        for x in range(side // 2, size[0] - side, 2 * side + side // 5):
            image.paste("white", (x, y, x + side, y + side))
            boxes.append([x, y, x + side, y + side])
    return image, sorted(boxes)


def build_predictor(batch_size=1, **settings):
    """Return the predictor of a model that was trained on images of 256 pixels, and the batches that it receives."""
    checkpoint = {"format": dg.FORMAT, "detector": {}, "classes": ["square"], "threshold": 0.6, "class_thresholds": {}}
    checkpoint |= {"class_groups": {}, "camera_scales": [1.0], "training_sizes": [[256, 256]]}
    network = nn.Linear(1, 1)
    config = dg.Config(data="farms", image_size=256, crop=0, precision="float32", **settings)
    predictor, batches = TilingPredictor(network, checkpoint | {"detector": network.state_dict()}, config), []
    predictor.detect_batch = lambda images, score_floor: batches.append(images) or find_squares(images, score_floor)
    predictor.tile_side, predictor.tile_overlap, predictor.batch_size = 520, 64, batch_size
    return predictor, batches


@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_object_is_found_once_across_seams(batch_size):
    fields = [draw_field(size, 20) for size in [(521, 200), (1000, 777), (100, 100), (100, 100), (2000, 45)]]
    results = build_predictor(batch_size, scale=[1])[0]([image for image, _ in fields])
    assert [sorted(result["boxes"].tolist()) for result in results] == [boxes for _, boxes in fields]


@pytest.mark.parametrize(
    ("size", "side", "scale", "reading"),
    [
        ((256, 256), 20, 1, "resized"),
        ((1024, 1024), 80, 0.25, "resized"),
        ((512, 512), 20, 1, "tiled"),
        ((1280, 1024), 20, 1, "tiled"),
        ((2048, 256), 20, 1, "tiled"),
    ],
)
def test_detections_choose_the_reading(size, side, scale, reading):
    image, boxes = draw_field(size, side)
    (result,) = build_predictor()[0](image)
    assert (result["scale"], result["reading"]) == (scale, reading)
    assert np.array(sorted(result["boxes"].tolist())) == approx(np.array(boxes), abs=2)


def test_training_size_takes_one_pass_and_a_sharper_image_few():
    predictor, batches = build_predictor()
    assert predictor(draw_field((256, 256), 10)[0])[0]["scale"] == 1 and len(batches) == 1
    assert predictor(draw_field((4096, 4096), 320)[0])[0]["scale"] == 1 / 16 and len(batches) < 81 / 2


def test_one_object_in_a_large_image_is_found():
    image = Image.new("RGB", (2048, 2048))
    image.paste("white", (1900, 100, 1920, 120))
    assert build_predictor()[0](image)[0]["boxes"].tolist() == [[1900, 100, 1920, 120]]


@pytest.mark.parametrize("seed", range(3))
def test_result_is_independent_of_other_images_and_order(trained_run, seed):
    rng, detector = np.random.default_rng(seed), dg_fcos.load(trained_run)
    images = [draw_scene(rng, size=rng.choice([64, 128, 256]), object_count=rng.integers(3))[0] for _ in range(6)]
    images += [image.resize((2 * image.width, 2 * image.height)) for image in images[:2]]
    alone = [detector(image)[0] for image in images]
    indices = rng.integers(len(images), size=12)
    for index, result in zip(indices, detector([images[index] for index in indices]), strict=True):
        assert result["scale"] == alone[index]["scale"]
        torch.testing.assert_close(result["boxes"], alone[index]["boxes"])


def test_several_scales_are_merged():
    image = Image.new("RGB", (256, 256))
    boxes = [[10, 10, 16, 16], [40, 40, 54, 54], [100, 100, 140, 140]]
    for box in boxes:
        image.paste("white", tuple(box))
    (result,) = build_predictor(scale=[1, 2])[0](image)
    assert np.array(sorted(result["boxes"].tolist())) == approx(np.array(boxes), abs=1) and result["scale"] == [1, 2]


def test_two_objects_on_a_wide_background(trained_run):
    image, _ = draw_scene(0, size=900, object_count=0)
    image.paste(draw_scene(1)[0], (400, 300))
    for options in ({}, {"scale": 1}):
        assert sorted(dg_fcos.load(trained_run, **options)(image)[0]["names"]) == ["leaf", "pod"]


@pytest.mark.parametrize(("has_group_norm", "format_number", "expected"), [(1, 3, 1024), (1, 4, 128), (0, 4, 1024)])
def test_group_norm_limits_the_tile_side(trained_run, tmp_path, has_group_norm, format_number, expected):
    checkpoint = torch.load(trained_run / "best.pt") | {"format": format_number}
    if has_group_norm:
        state = checkpoint["detector"]
        checkpoint["detector"] = {re.sub(r"(conv\.[14])\.1", r"\1", name): value for name, value in state.items()}
    torch.save(checkpoint, tmp_path / "best.pt")
    assert dg_fcos.load(tmp_path / "best.pt").tile_side == expected


def test_given_image_size_is_obeyed(trained_run, tmp_path):
    draw_farm(tmp_path / "data/wide", size=256, images=6)
    flags = ["--checkpoint", trained_run, "--data", tmp_path / "data", "--out"]
    chosen = dg_fcos.main([*flags, tmp_path / "chosen"]).metrics
    given = dg_fcos.main([*flags, tmp_path / "given", "--image-size", "64"]).metrics
    assert chosen["scales"] == {"wide": 1} and given["scales"] == {"wide": 0.25}
    assert chosen["map50"] > 0.9 and given["map50"] < 0.5


def test_one_image_for_each_core_gives_equal_boxes_and_keeps_the_thread_count(trained_run):
    images, thread_count = [draw_scene(seed)[0].resize((64 + seed, 64)) for seed in range(5)], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        detector = dg_fcos.load(trained_run)
        for image, result in zip(images, detector(images), strict=True):
            torch.testing.assert_close(result["boxes"], detector(image)[0]["boxes"])
        assert (detector.core_pool.submit(torch.get_num_threads).result(), torch.get_num_threads()) == (1, 2)
    finally:
        torch.set_num_threads(thread_count)
