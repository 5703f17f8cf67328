"""Two small data sets, and a finished run on each."""

import json

import pytest
import torch

import dg_fcos
from tests.helpers import (
    FARM_FLAGS,
    MARKUP_NAME,
    draw_farm,
    write_yolo_domain,
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, only one worker trains `trained_run`."""
    for item in items:
        if "trained_run" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("trained run"))


@pytest.fixture(scope="session")
def tiny_flags(tmp_path_factory):
    """The flags of a run of two epochs of two steps, at a rate that lifts some scores above FCOS's floor."""
    root = tmp_path_factory.mktemp("farms")
    for domain in ("a", "b", "c", "t&lt;"):
        write_yolo_domain(root / domain, names=f"{MARKUP_NAME}\nweed")
    flags = (
        "--size small --weights none --image-size 64 --crop 0 --batch-size 2 --epochs 2 --epoch-steps 2 --device cpu"
    )
    return ["--data", str(root), "--target", "t&lt;", "--precision", "float32", "--lr", "0.003", *flags.split()]


@pytest.fixture(scope="session")
def finished_run(tiny_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    dg_fcos.main([*tiny_flags, "--out", str(directory)])
    detections = json.loads((directory / "predictions.json").read_text())
    assert {row["category_id"] for row in detections} == {1, 2}, (
        "tests that compare predictions need some of each class"
    )
    return directory


@pytest.fixture(scope="session")
def farm_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("learnable")
    for domain in ("north", "south", "coast"):
        draw_farm(root / domain)
    return root


@pytest.fixture(scope="session")
def trained_run(farm_directory, tmp_path_factory):
    """A run that has learnt its data."""
    flags = ["--data", farm_directory, "--target", "coast", *FARM_FLAGS, "--epoch-steps", "120"]
    directory, metrics = dg_fcos.main([*flags, "--out", tmp_path_factory.mktemp("trained")])
    assert metrics["map50"] > 0.95
    return directory


@pytest.fixture(autouse=True)
def seed_torch():
    """No test's random numbers depend on which tests ran before it."""
    torch.manual_seed(0)
