"""Helpers for the tests of dg_support, besides those of test_dg.py."""

import json
import shlex
import signal
import zlib
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image, ImageDraw

import datasets
import dg_common as dg
from dg_support.data.splits import load_any_splits
from test_dg import write_file, write_image

MARKUP_NAME = "=<b>ear|*"  # a class name that a spreadsheet, a page and a Markdown table would each act on
FARM_FLAGS = shlex.split(
    "--size small --weights none --image-size 64 --crop 0 --lr 0.002 --precision float32 --device cpu"
)


def write_yolo_domain(directory, images=3, rows="0 0.3 0.5 0.4 0.5\n1 0.7 0.5 0.3 0.4\n", names="ear\nweed\n"):
    for number in range(images):
        write_image(directory / f"images/{number}.png")
        write_file(directory / f"labels/{number}.txt", rows)
    write_file(directory / "classes.txt", names)


def draw_scene(seed, size=64, object_count=2):
    """Return an image of a red disc and a blue square on a noisy background, and their YOLO rows."""
    rng = np.random.default_rng(seed)
    background = rng.normal((90, 110, 80), 6, (size // 4, size // 4, 3)).astype(np.uint8)
    image = Image.fromarray(background).resize((size, size))
    rows = []
    for label, half in enumerate(rng.permutation(2)[:object_count]):
        side = int(rng.integers(20, 28))
        x, y = int(half * size // 2 + rng.integers(0, size // 2 - side)), int(rng.integers(0, size - side))
        draw = ImageDraw.Draw(image)
        (draw.rectangle if label else draw.ellipse)((x, y, x + side - 1, y + side - 1), "blue" if label else "red")
        rows.append(f"{label} {(x + side / 2) / size} {(y + side / 2) / size} {side / size} {side / size}")
    return image, rows


def draw_farm(directory, images=8, labelled=(0, 1), **options):
    """Write a domain that a small detector learns in seconds."""
    write_file(directory / "classes.txt", "pod\nleaf")
    for number in range(images):
        image, rows = draw_scene([zlib.crc32(directory.name.encode()), number], **options)
        image.save(directory / f"{number}.png")
        write_file(directory / f"{number}.txt", "\n".join(row for row in rows if int(row[0]) in labelled))


def build_voc(*boxes, size=(100, 80)):
    template = "<object><name>{}</name><difficult>{}</difficult><part><name>x</name></part><bndbox>{}</bndbox></object>"
    corners = "<xmin>{0}</xmin><xmax>{2}</xmax><ymin>{1}</ymin><ymax>{3}</ymax>"
    body = "".join(template.format(name, hard, corners.format(*box)) for name, box, hard in boxes)
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{body}</annotation>"


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def run_interrupted(monkeypatch, script, flags, at=3, number=signal.SIGINT):
    """Send a signal during a step."""
    step = dg.Trainer.step

    def step_with_signal(trainer, *args, **options):
        if trainer.steps == at - 1:
            signal.raise_signal(number)
        return step(trainer, *args, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr(dg.Trainer, "step", step_with_signal)
        script.main(flags)


def load_splits(data, root=None, **flags):
    return load_any_splits(dg.Config(data=str(data), root=root, **flags))


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("."))


def build_empty_record(path, domain="", warnings=None):
    return datasets.build_record(path, domain, [], str(path), defaultdict(list) if warnings is None else warnings)
