"""Training runs: their directory, resuming and stopping."""

import json
import math
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from pytest import approx

import datasets
import dg_common as dg
import dg_fcos
import dg_frcnn
import dg_yolov3
import evaluate
from dg_support import probe
from dg_support.reports import report
from evaluate import CountingRule, GroundTruth, concatenate_boxes
from test_dg import (
    are_equal,
    compute_coco_precision,
    every_script,
    parse_config,
    read_log,
    read_outcome,
    require_module,
    run_two_processes,
    write_file,
    write_image,
)
from tests.helpers import FARM_FLAGS, MARKUP_NAME, list_files, run_interrupted


def test_run_directory_contents(finished_run, capsys):
    names = (
        "best.pt config.json ground_truth.json images.json last.pt log.jsonl metrics.json predictions.json report.html"
    )
    assert [path.name for path in list_files(finished_run) if path.parent == finished_run] == names.split()
    entry = read_log(finished_run)[1]
    assert set(dg.TERMS) < entry["losses"].keys() and entry["chance"] == 1 / 3 and 0 <= entry["image_accuracy"] <= 1
    result, paths = (
        json.loads((finished_run / "metrics.json").read_text()),
        [finished_run / n for n in names.split()[2::5]],
    )
    evaluate.main(["score", *map(str, paths)])
    table = capsys.readouterr().out
    assert r"| =\<b>ear\|\* |" in table and f" {100 * result['map50']:.1f} |" in table
    page = (finished_run / "report.html").read_text()
    assert "=&lt;b&gt;ear" in page and "t&amp;lt;" in page and MARKUP_NAME not in page and "http" not in page
    assert page.count("<svg") >= 7 and page.count("<img") == 6
    assert "images a domain" in page
    assert result["probe"]["chance"] == 1 / 3 and 0 <= result["probe"]["instance"] <= 1
    assert result["map50"] == approx(np.nanmean(compute_coco_precision(*paths, None)[0]), abs=1e-9)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--sources", "a", "--method", "dg"], "a is the only source domain.*--method baseline"),
        (["--weights", "coco"], "only for --size full"),
        (["--device", "cuda:99"], "cuda:99 is not available"),
        (["--resume"], "holds no run"),
    ],
)
def test_refused_run_leaves_nothing(tiny_flags, tmp_path, flags, error):
    with pytest.raises(SystemExit, match=error):
        dg_fcos.main([*tiny_flags, *flags, "--out", str(tmp_path / "run")])
    assert not (tmp_path / "run").exists()


def test_resume_needs_lock_and_same_labels(tiny_flags, tmp_path, monkeypatch):
    again = ["--out", tmp_path / "run", "--resume"]
    run_interrupted(monkeypatch, dg_fcos, [*tiny_flags, *again[:2]])
    changed = shutil.copytree(tiny_flags[1], tmp_path / "changed")
    write_file(changed / "a/labels/0.txt", "0 .5 .5 .2 .2")
    with pytest.raises(SystemExit, match="differ from those"):
        dg_fcos.main([*again, "--data", changed])
    with filelock.FileLock(tmp_path / "run/.lock"), pytest.raises(SystemExit, match="another run"):
        dg_fcos.main(again)


@every_script
def test_method_flags_reach_trainer(script, tiny_flags, tmp_path, monkeypatch):
    def capture_trainer(flags):
        def stop(trainer, *_, **__):
            raise StopIteration(trainer)

        with monkeypatch.context() as patch, pytest.raises(StopIteration) as stopped:
            patch.setattr(dg.Trainer, "step", stop)
            script.main([*tiny_flags, *flags.split(), "--out", tmp_path])
        return stopped.value.value

    trainer = capture_trainer(
        "--alphas 1 2 3 4 5 --method cca --schedule alternating --reversal 0.7 --precision bfloat16"
    )
    assert (
        trainer.objective == dg.Objective({"erc": 4, "cel": 5}, 0.7)
        and trainer.alternates
        and trainer.dtype == torch.bfloat16
    )
    trainer = capture_trainer("--as-written --optimizer sgd --lr 0.5 --weight-decay 0.25")
    assert trainer.objective.as_written and list(trainer.alphas) == list(dg.TERMS) and not trainer.alternates
    assert (
        trainer.optimizer.param_groups[0].items() >= {"initial_lr": 0.5, "weight_decay": 0.25, "momentum": 0.9}.items()
    )


def test_run_is_never_overwritten_or_contradicted(tiny_flags, finished_run):
    before, again = read_outcome(finished_run), ["--out", str(finished_run), "--resume"]
    for script, flags, error in [
        (dg_fcos, [*tiny_flags, "--out", str(finished_run)], "not empty.*--resume"),
        (dg_fcos, [*tiny_flags, "--out", f"{tiny_flags[1]}/run"], "lies in the data directory"),
        (dg_fcos, [*again, "--lr", "0.5"], "--lr 0.5 contradicts"),
        (dg_frcnn, again, "made by dg_fcos.py"),
        (dg_yolov3, ["--checkpoint", str(finished_run / "best.pt")], "made by dg_fcos.py"),
        (dg_fcos, ["--checkpoint", str(finished_run / "config.json")], "not a checkpoint"),
    ]:
        with pytest.raises(SystemExit, match=error):
            script.main(flags)
    dg_fcos.main([*tiny_flags, *again, "--alphas", *map(str, dg.ALPHAS)])  # flags that agree are welcome
    assert read_outcome(finished_run) == before


@pytest.mark.parametrize("alphas", ["1 2 3 4", "auto 1", "1 2 3 4 x", "1 2 3 4 nan", "1 2 3 4 -5"])
def test_alphas_are_validated(alphas, capsys):
    with pytest.raises(SystemExit):
        dg_fcos.main(["--alphas", *alphas.split()])
    assert "error: --alphas" in capsys.readouterr().err


def test_device_is_announced(capsys, monkeypatch):
    monkeypatch.setattr(dg, "choose_device", lambda _: torch.device("cpu"))
    dg.open_device(parse_config(dg_fcos, "--data", "gwhd", "--precision", "float32"))
    assert re.match(r"Device: cpu.*float32\n.*finds no GPU.*--size small", capsys.readouterr().out)


@pytest.mark.parametrize("cause", ["no kernel image", "out of memory"])
def test_unusable_gpu_is_found_before_download(monkeypatch, cause):
    def raise_cuda_error(*_, **__):
        raise RuntimeError(f"CUDA error: {cause}")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", id)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    monkeypatch.setattr(datasets, "download_gwhd", pytest.fail)
    with pytest.raises(SystemExit, match=f"cannot use --device auto.*{cause}"):
        dg_fcos.main(["--data", "gwhd"])


def test_file_system_without_locks(tmp_path, monkeypatch, capsys):
    def refuse_lock(*_):
        raise NotImplementedError("no flock")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse_lock)
    with dg.lock_directory(tmp_path):
        assert "cannot be locked" in capsys.readouterr().out


def test_read_only_output_and_full_memory_get_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(SystemExit, match="read-only"), dg.exit_on_error(), dg.lock_directory(tmp_path):
        pass
    with pytest.raises(SystemExit, match=r"^error: .*out of memory.*$"), dg.exit_on_error():
        torch.empty(2**60, dtype=torch.uint8)


def test_probe_reads_a_domain_cue_and_not_noise():
    noise = torch.randn(2, 2, 500, 8)
    assert probe.compute_probe_accuracy(*noise) == approx(0.5, abs=0.06)
    noise[:, 1, :, 0] += 6
    assert probe.compute_probe_accuracy(*(1e-3 * noise)) > 0.98


@every_script
@pytest.mark.parametrize("more", ["--recipe strong --alphas auto", "--schedule alternating"])
def test_resume_is_bit_identical(script, more, tiny_flags, tmp_path, monkeypatch):
    flags = [*tiny_flags, *more.split(), "--sources", "a,b"]
    monkeypatch.setattr(dg, "AUTO_INTERVAL", 3)  # the resumed epoch has a step before a measurement, and one with it
    script.main([*flags, "--out", tmp_path / "whole"])
    run_interrupted(monkeypatch, script, [*flags, "--out", tmp_path / "broken"])
    script.main(["--out", tmp_path / "broken", "--resume", "--device", "cpu"])
    assert read_outcome(tmp_path / "broken") == read_outcome(tmp_path / "whole")


@pytest.mark.parametrize("repair", [write_image, Path.unlink])
def test_damaged_image_can_be_replaced_or_removed(tiny_flags, tmp_path, monkeypatch, repair):
    data = shutil.copytree(tiny_flags[1], tmp_path / "data")
    flags = [*tiny_flags, "--data", data, "--out", "~/run"]
    monkeypatch.setenv("HOME", str(tmp_path))
    run_interrupted(monkeypatch, dg_yolov3, flags)
    os.truncate(data / "a/images/2.png", 500)
    for more in (["--resume"], ["--out", tmp_path / "other"]):
        with pytest.raises(SystemExit, match=r"2\.png: cannot read"):
            dg_yolov3.main([*flags, *more])
    repair(data / "a/images/2.png")
    dg_yolov3.main([*flags, "--resume"])
    assert len(read_log(tmp_path / "run")) == 2 and not (tmp_path / "other").exists()


@pytest.mark.parametrize("failing_write", [2, 3, 4, 5, 6])
def test_full_disk_loses_at_most_an_epoch(tiny_flags, finished_run, tmp_path, monkeypatch, failing_write):
    writes = iter(range(1, 99))

    def fsync(file):
        if next(writes) == failing_write:
            os.ftruncate(file, 10)
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"No space"):
        patch.setattr(os, "fsync", fsync)
        dg_fcos.main([*tiny_flags, "--out", str(tmp_path)])
    assert all(torch.load(path)["epoch"] == 1 for path in tmp_path.glob("*.pt")) and not list(
        tmp_path.glob(".*.partial")
    )
    dg_fcos.main(["--out", str(tmp_path), "--resume", "--device", "cpu"])
    assert read_outcome(tmp_path) == read_outcome(finished_run)


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_signal_loses_no_step(tiny_flags, finished_run, tmp_path, monkeypatch, capsys, number, step):
    handler = signal.getsignal(number)
    run_interrupted(monkeypatch, dg_fcos, [*tiny_flags, "--out", tmp_path], step, number)
    assert signal.getsignal(number) is handler
    dg_fcos.main(["--out", tmp_path, "--resume", "--device", "cpu"])
    assert f"steps {step} to 4" in capsys.readouterr().out and read_outcome(tmp_path) == read_outcome(finished_run)


@pytest.mark.parametrize("retry", ["again", "resumed", "resumed from a save"])
def test_out_of_memory_resumes_with_smaller_batch(tiny_flags, tmp_path, monkeypatch, capsys, retry):
    step = dg.Trainer.step

    def step_out_of_memory(trainer, batch, **options):
        if len(batch[0]) > 1 and trainer.steps == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(trainer, batch, **options)

    monkeypatch.setattr(dg.Trainer, "step", step_out_of_memory)
    monkeypatch.setattr(dg, "READ_INTERVAL", 1)
    monkeypatch.setattr(dg, "SAVE_INTERVAL", 0 if "save" in retry else 300)
    with pytest.raises(SystemExit, match=r"out of memory.*smaller --batch-size"):
        dg_fcos.main([*tiny_flags, "--out", tmp_path])
    capsys.readouterr()
    dg_fcos.main([*tiny_flags, "--out", tmp_path, "--batch-size", "1", *(["--resume"] if retry != "again" else [])])
    assert f"steps {int('save' in retry)} to 4" in capsys.readouterr().out and len(read_log(tmp_path)) == 2


def test_float16_overflow_skips_a_step(tiny_flags, tmp_path, monkeypatch):
    calls, erc_loss = iter(range(1, 99)), dg.compute_erc_loss
    monkeypatch.setattr(dg, "compute_erc_loss", lambda *args: erc_loss(*args) * (math.inf if next(calls) == 3 else 1))
    dg_fcos.main([*tiny_flags, "--precision", "float16", "--out", tmp_path])
    assert all(math.isfinite(loss) for entry in read_log(tmp_path) for loss in entry["losses"].values())


def test_report_qualifies_counts(trained_run, farm_directory, tmp_path):
    dg_fcos.main(["--data", farm_directory, *FARM_FLAGS, "--max-steps", "1", "--out", tmp_path])
    poor, good = ((directory / "report.html").read_text() for directory in (tmp_path, trained_run))
    assert "under-trained" in poor and "under-trained" not in good
    assert "<td>val</td><td>4</td><td>100.0</td>" in good and "<td>test</td><td>16</td>" in good
    assert "<td>16 to 32</td><td>16</td><td>100.0</td>" in good


def test_confusion_table_and_worst_images():
    boxes = np.array([[10 * n, 0, 10 * n + 8, 8] for n in range(6)])
    objects = concatenate_boxes([([1], boxes[:1], [0]), ([0] * 5, boxes[:5], [0] * 5)])
    detections = concatenate_boxes([([], boxes[:0], []), ([0, 1, 1], boxes[[0, 1, 5]], [0.7, 0.8, 0.9])])
    reported = evaluate.match_reported(GroundTruth(objects, ["a", "a"], ["ear", "weed"]), detections, CountingRule(0.5))
    expected = [["ear", "1", "1", "3"], ["weed", "0", "0", "1"], ["no object", "0", "1", "0"]]
    assert report.build_confusion_table(reported)[1:] == expected
    assert report.rank_images(reported)[1] == [1, 0]


def test_divergence_names_term_and_keeps_checkpoint(tiny_flags, tmp_path, monkeypatch):
    calls, erc_loss = iter(range(1, 99)), dg.compute_erc_loss
    monkeypatch.setattr(dg, "compute_erc_loss", lambda *args: erc_loss(*args) * (math.nan if next(calls) == 3 else 1))
    with pytest.raises(SystemExit, match=r"step 3: the loss erc is nan\. The checkpoints .* from before"):
        dg_fcos.main([*tiny_flags, "--out", str(tmp_path)])
    last = torch.load(tmp_path / "last.pt")
    assert last["epoch"] == 1 and all(x.isfinite().all() for x in last["detector"].values())


def test_two_processes_keep_equal_weights(tiny_flags, tmp_path):
    runs = [("dg_frcnn", "--schedule=fused"), ("dg_yolov3", "--alphas=auto"), ("dg_fcos", "--schedule=alternating")]
    program = f"""
import importlib, os, sys, torch, torch.distributed as dist
import dg_common as dg
build, destroy, dist.destroy_process_group = dg.Checkpointer.build_checkpoint, dist.destroy_process_group, lambda: None
def save_and_build(checkpointer):
    torch.save(checkpointer.trainer.model.state_dict(), f"{{checkpointer.config.out}}-{{os.environ['RANK']}}.pt")
    return build(checkpointer)
dg.Checkpointer.build_checkpoint = save_and_build
for name, flag in {runs}:
    importlib.import_module(name).main([*sys.argv[1:], flag, "--out", name + flag])
destroy()
"""
    run_two_processes(write_file(tmp_path / "train.py", program), *tiny_flags)
    for name, flag in runs:  # with 2 images and 3 domains, each process always lacks a domain
        directory = tmp_path / (name + flag)
        assert are_equal(*(torch.load(f"{directory}-{rank}.pt") for rank in range(2)))
        sys.modules[name].main(
            ["--checkpoint", f"{directory}/best.pt", "--precision", "float32", "--out", f"{directory}-alone"]
        )
        shared, alone = (json.loads(Path(f, "predictions.json").read_text()) for f in (directory, f"{directory}-alone"))
        assert [row["image_id"] for row in shared] == [row["image_id"] for row in alone]


def test_tensorboard_has_the_losses(finished_run):
    events = require_module("tensorboard.backend.event_processing.event_accumulator")
    tags = events.EventAccumulator(str(finished_run / "tensorboard")).Reload().Tags()["scalars"]
    assert {*dg.TERMS, "class", "val_map50"} <= set(tags)
