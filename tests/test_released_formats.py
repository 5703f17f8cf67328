"""Run directories that each released commit really wrote. The commits come from the git history."""

import io
import json
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from pytest import approx

import dg_fcos
import dg_frcnn
import dg_yolov3
from dg_support.reports.comparison import compare_runs
from test_dg import ROOT, read_log
from tests.helpers import FARM_FLAGS, list_files, read_metrics

RELEASES = {1: "9fa0487", 2: "75ef608", 3: "d00a84f", 4: "2b2ee6c"}
PROGRAM = """
import shutil, sys
import dg_common, dg_fcos, dg_frcnn, dg_yolov3
flags = [*sys.argv[1:], "--workers", "0", "--epochs", "2", "--batch-size", "2"]
target = ["--target", "coast"]
step = dg_common.Trainer.step
def copy_and_step(trainer, *args, **options):
    if trainer.steps == 27:  # the directory as a kill would leave it
        shutil.copytree("../finished", "../unfinished")
        dg_common.Trainer.step = step
    return step(trainer, *args, **options)
dg_common.Trainer.step = copy_and_step
dg_fcos.main([*flags, *target, "--epoch-steps", "25", "--out", "../finished"])
dg_fcos.main([*flags, "--epoch-steps", "1", "--out", "../validated"])
scoring = ["--image-size", "64", "--precision", "float32", "--out"]
dg_fcos.main(["--checkpoint", "../finished/best.pt", *scoring, "../finished-scored"])
for script, steps in [(dg_frcnn, "2"), (dg_yolov3, "20")]:
    script.main([*flags, *target, "--epoch-steps", steps, "--out", "../" + script.__name__])
    script.main(["--checkpoint", f"../{script.__name__}/best.pt", *scoring, f"../{script.__name__}-scored"])
"""


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(f"format {n}")) for n in RELEASES]
)
def released(request, farm_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASES[request.param]], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory / "code", filter="data")
    subprocess.run(
        [sys.executable, "-c", PROGRAM, "--data", farm_directory, *FARM_FLAGS], cwd=directory / "code", check=True
    )
    assert json.loads((directory / "finished/config.json").read_text())["format"] == request.param
    assert read_metrics(directory / "finished")["map50"] > 0.5
    return directory


def test_resuming_finished_run_changes_nothing(released):
    before = {path: path.read_bytes() for path in list_files(released / "finished")}
    outcome = dg_fcos.main(["--out", released / "finished", "--resume"])
    assert {path: path.read_bytes() for path in list_files(released / "finished")} == before
    assert outcome.metrics == read_metrics(released / "finished")


@pytest.mark.parametrize(("script", "name"), [(dg_fcos, "finished"), (dg_frcnn, "dg_frcnn"), (dg_yolov3, "dg_yolov3")])
def test_checkpoint_predicts_as_before(released, script, name, tmp_path):
    flags = ["--checkpoint", released / name / "best.pt", "--precision", "float32", "--image-size", "64"]
    assert script.main([*flags, "--out", tmp_path]).metrics["map50"] == approx(
        read_metrics(released / f"{name}-scored")["map50"], abs=0.01
    )
    before, after = (
        json.loads((directory / "predictions.json").read_text())
        for directory in (released / f"{name}-scored", tmp_path)
    )
    before, after = (
        torch.tensor([[row["image_id"], *row["bbox"], row["score"]] for row in rows]) for rows in (before, after)
    )
    best = before[before[:, -1].argsort(descending=True)[:5]]
    assert torch.cdist(best.double(), after.double(), p=float("inf")).amin(1).max() < 0.02


def test_run_without_target_keeps_validation_images(released, tmp_path):
    dg_fcos.main(["--checkpoint", released / "validated/best.pt", "--out", tmp_path])
    before, after = (
        json.loads((directory / "ground_truth.json").read_text()) for directory in (released / "validated", tmp_path)
    )
    assert {image["file_name"] for image in before["images"]} == {image["file_name"] for image in after["images"]}


def test_unfinished_run_resumes_and_compares(released, capsys, tmp_path):
    directory = shutil.copytree(released / "unfinished", tmp_path / "run")
    outcome = dg_fcos.main(["--out", directory, "--resume", "--device", "cpu"])
    printed = capsys.readouterr().out
    assert "steps 25 to 50" in printed
    assert [entry["step"] for entry in read_log(directory)] == [25, 50]
    assert outcome.metrics["map50"] > read_metrics(released / "finished")["map50"] - 0.2
    assert f"{100 * read_metrics(released / 'finished')['map50']:.1f}" in compare_runs(
        [directory, released / "finished"]
    )


def test_checkpoint_fine_tunes(released, farm_directory, tmp_path):
    flags = [
        "--weights",
        released / "finished/best.pt",
        "--data",
        farm_directory,
        "--sources",
        "north",
        "--target",
        "coast",
    ]
    outcome = dg_fcos.main([*flags, "--max-steps", "2", "--out", tmp_path])
    assert outcome.metrics["map50"] > read_metrics(released / "finished")["map50"] - 0.1
    before, after = (torch.load(directory / "best.pt")["detector"] for directory in (released / "finished", tmp_path))
    assert [name for name in before if "head" in name] == [name for name in after if "head" in name]
