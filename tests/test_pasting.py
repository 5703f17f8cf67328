"""The code outside the checkout: pasted beside the listings of docs/adapt.md, or installed."""

import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

import dg_fcos
from dg_support.reports.comparison import compare_runs
from test_dg import MODELS, ROOT, read_log, read_outcome, require_module, write_file

LISTINGS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adapt.md").read_text(), re.DOTALL)


def test_listings_run_with_script_and_dg_common(tmp_path):
    for name in ("dg_common.py", "dg_fcos.py", "dg_frcnn.py", "dg_yolov3.py"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("datasets.py", "evaluate.py", "dg_support.py"):
        (tmp_path / name).write_text("raise ImportError('the project has its own')")
    loop, with_trainer, retinanet = LISTINGS[:3]
    data = """
import torch
target = {"boxes": torch.tensor([[8.0, 8, 40, 44]]), "labels": torch.tensor([2])}
images = [torch.rand(3, 64, 64), torch.rand(3, 64, 80)]
dataset = [(image, target | {"domain": domain}) for domain in range(3) for image in images]
domains, steps = [0, 0, 1, 1, 2, 2], 2
size, image_size, weights = "small", 64, "none"
"""
    check = "assert trainer.steps == 2 and all((values[t] + losses[t]).isfinite() for t in dg.TERMS); del trainer"
    program = [data]
    for script, model in MODELS.items():
        program += [loop.replace("dg_fcos", script.__name__).replace("DGFCOS", model.__name__), with_trainer, check]
    program += [retinanet.replace('weights_backbone="IMAGENET1K_V1"', "weights_backbone=None, min_size=64"), check]
    subprocess.run([sys.executable, "-c", "\n".join(program)], cwd=tmp_path, check=True)


def test_custom_loss_trains_and_compares(tiny_flags, finished_run, tmp_path, monkeypatch):
    flags = [*tiny_flags, "--method", "baseline", "--out"]
    for name, more in [("coral", []), ("heavy", ["--coral-weight", "3"])]:
        monkeypatch.setattr(sys, "argv", ["coral.py", *flags, str(tmp_path / name), *more])
        runpy.run_path(str(ROOT / "examples/coral.py"), run_name="__main__")
    dg_fcos.main([*flags, tmp_path / "plain"])
    assert (
        read_log(tmp_path / "heavy")[0]["losses"]["coral"] > 10 * read_log(tmp_path / "coral")[0]["losses"]["coral"] > 0
    )
    assert read_outcome(tmp_path / "coral")[0] != read_outcome(tmp_path / "plain")[0]
    for weight in ("0.1", "3.0"):
        row = rf"fcos baseline coral_weight={weight} model=CoralFCOS \| method \| fcos baseline .*one seed"
        assert re.search(row, compare_runs([tmp_path, finished_run]))


@pytest.mark.parametrize("version", ["standard", "editable"])
def test_install_coexists_with_other_datasets_module(tiny_flags, tmp_path, version):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".git", ".venv", ".carry", ".*_cache", "runs")
    )
    wheel = next(
        require_module("hatchling.builders.wheel")
        .WheelBuilder(str(source))
        .build(directory=str(tmp_path), versions=[version])
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    modules = sorted(path.stem for path in (tmp_path / "site").glob("*.py"))
    assert modules == [
        "dg_common",
        "dg_datasets",
        "dg_detr",
        "dg_evaluate",
        "dg_fcos",
        "dg_frcnn",
        "dg_study",
        "dg_yolov3",
    ]
    assert not list((tmp_path / "site/dg_support").glob("*test*"))
    for name in ("datasets", "evaluate"):
        write_file(tmp_path / f"site/{name}.py", "raise ImportError('this one is Hugging Face')")
    for name in ("dg_fcos.py", "dg_support/sizes.py"):
        write_file(source / name, (source / name).read_text() + "print('edited')\n")
    program = f"""
import sys
from importlib.metadata import distribution
commands = {{entry.name: entry.load() for entry in distribution("dg-detection").entry_points}}
def run(*words):
    sys.argv = list(words)
    assert commands[words[0]]() is None  # which is the exit status
for name in ("dg-fcos", "dg-frcnn", "dg-yolov3"):
    run(name, *{tiny_flags}, "--max-steps", "1", "--out", name)
run("dg-datasets", *{tiny_flags[:4]})
run("dg-evaluate", "compare", "dg-fcos", "dg-frcnn", "dg-yolov3")
"""
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path / "site", check=True, stdout=subprocess.PIPE)
    assert b"| yolov3 dg" in output.stdout and output.stdout.count(b"edited") == (2 if version == "editable" else 0)
