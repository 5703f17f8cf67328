"""Comparing runs, and the scripts that make many of them."""

import contextlib
import csv
import io
import json
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import dg_common as dg
import evaluate
from dg_support.reports.comparison import compare_runs
from test_dg import (
    ROOT,
    write_file,
    write_gwhd,
)


def test_compare_pairs_seeds_and_refuses_other_test_data(finished_run, tmp_path):
    def write_run(method, seed, score, recipe="paper", **changes):
        config, result = (json.loads((finished_run / f"{name}.json").read_text()) for name in ("config", "metrics"))
        config["settings"] |= {"method": method, "seed": seed, "recipe": recipe}
        write_file(tmp_path / f"{recipe}{method}{seed}/config.json", config | changes)
        return write_file(tmp_path / f"{recipe}{method}{seed}/metrics.json", result | {"map50": score}).parent

    scores = {"baseline": [0.50, 0.60, 0.70], "dg": [0.53, 0.64, 0.75], "bba": [0.49, 0.63, 0.71], "cca": [0.48]}
    directories = [write_run(method, seed, score) for method in scores for seed, score in enumerate(scores[method])]
    text = re.sub(" +", " ", compare_runs(directories[::-1], tmp_path / "page.html"))
    assert re.search(
        r"fcos dg \| method \| fcos baseline \| 3 \| 64.0 ± 11.0 \| 60.0 ± 10.0 \| \+4.0 \(\+1.5 to \+6.5\) \|", text
    )
    assert (
        "+1.0 (-4.0 to +6.0), within noise" in text
        and "| 1 | 48.0 | 50.0 | -2.0 (one seed" in text
        and "| 64.0 (+4.0) |" in text
    )
    assert (tmp_path / "page.html").read_text().count("<polyline") == 12
    files = [tmp_path / "table.csv", tmp_path / "table.tex"]
    evaluate.main(["compare", *directories, "--against", "fcos bba", "--csv", files[0], "--latex", files[1]])
    rows = list(csv.DictReader(io.StringIO(files[0].read_text())))
    assert [float(row["map50"]) for row in rows if row["run"] == "fcos dg"] == scores["dg"]
    assert (
        r"fcos dg & chosen & fcos bba & 3 & 64.0 $\pm$ 11.0" in files[1].read_text()
        and r"t\&lt;" in files[1].read_text()
    )
    assert compare_runs(directories, against=str(directories[6])) == compare_runs(directories, against="fcos bba")
    strong = [write_run("dg", 0, 0.58, "strong"), write_run("baseline", 0, 0.56, "strong")]
    assert "+8.0" not in compare_runs(directories + strong[:1]) and re.search(
        r"recipe .*\+5.0 \(one", compare_runs(directories + strong[:1])
    )
    text = compare_runs(directories + strong)
    assert re.search(r"dg recipe=strong .*baseline recipe=strong .*\+2.0 \(one", text) and "+6.0 (one" in text
    write_file(tmp_path / "predict-1/counts.csv", {})
    assert compare_runs([tmp_path]) == text
    assert re.search("Not compared.*predict-1", compare_runs(sorted(tmp_path.iterdir())))
    assert "fcos coral" in compare_runs([*directories, write_run("coral", 0, 0.5)])
    with pytest.raises(dg.InputError, match="tested on different data"):
        compare_runs([*directories, write_run("dg", 7, 0.9, data={"train": "a", "test": "b"})])
    with pytest.raises(dg.InputError, match="same settings and seed"):
        compare_runs([*directories, directories[0]])


@pytest.fixture
def runs_in_process(monkeypatch):
    """The runs of a study, without the seconds that each would spend importing torch."""

    def run(command, **_):
        with contextlib.redirect_stdout(sys.stderr):
            sys.modules[Path(command[1]).stem].main(command[2:])
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr("dg_support.runner.subprocess", SimpleNamespace(run=run))


def test_study_leaves_each_domain_out(tiny_flags, tmp_path, capsys, runs_in_process):
    from experiments import study

    flags = ["dg_yolov3", *tiny_flags[:2], "--sources", "a,b,c", "--seeds", "0", "--size", "small", "--max-steps", "1"]
    study.main([*flags, "--out", str(tmp_path)])
    text = re.sub(" +", " ", capsys.readouterr().out)
    assert "| run | a | b | c | mean | worst |" in text and "| yolov3 dg | method | yolov3 baseline |" in text
    assert json.loads((tmp_path / "without-b/yolov3-dg-paper-0/config.json").read_text())["domains"] == ["a", "c"]
    for fold, score in zip("abc", (0.2, 0.3, 0.7), strict=True):
        path = tmp_path / f"without-{fold}/yolov3-dg-paper-0/metrics.json"
        write_file(path, json.loads(path.read_text()) | {"map50": score})
    study.main([*flags, "--out", str(tmp_path)])
    assert "| yolov3 dg | 20.0 | 30.0 | 70.0 | 40.0 | 20.0 |" in re.sub(" +", " ", capsys.readouterr().out)


def test_reproduce_runs_skips_and_resumes(tmp_path, capsys, runs_in_process):
    from experiments import reproduce

    def list_commands(table, root):
        reproduce.main([table, "--root", str(root), "--out", str(tmp_path / "runs"), "--dry-run", *flags])
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("python")]

    flags = shlex.split("--detectors yolov3 --seeds 0 --size small --image-size 64 --max-steps 1 --batch-size 2")
    root = write_gwhd(tmp_path / "gwhd")
    assert [len(list_commands(table, root)) for table in "2345"] == [24, 2, 12, 2] and not (tmp_path / "runs").exists()
    reproduce.main(["3", "--root", str(root), "--out", str(tmp_path / "runs"), *flags])
    assert re.search(r"all images.*44\.44.*46\.54", capsys.readouterr().out) and not list_commands("3", root)
    next((tmp_path / "runs").rglob("metrics.json")).unlink()
    assert [command.endswith("--resume") for command in list_commands("3", root)] == [True]
    with pytest.raises(SystemExit, match="--max-steps 2 contradicts"):
        reproduce.main(["3", "--root", str(root), "--out", str(tmp_path / "runs"), *flags, "--max-steps", "2"])
    with pytest.raises(SystemExit, match="was made with --batch-size"):
        reproduce.main(["3", "--root", str(root), "--out", str(tmp_path / "runs"), *flags[:-2]])


def test_study_accepts_any_script(tiny_flags, tmp_path, capsys):
    from experiments import study

    flags = [*tiny_flags, "--methods", "baseline", "--seeds", "0", "--max-steps", "1", "--coral-weight", "2"]
    study.main([str(ROOT / "examples/coral.py"), *flags, "--out", str(tmp_path)])
    (config,) = tmp_path.glob("*/coral-baseline-paper-0/config.json")
    assert json.loads(config.read_text())["settings"]["coral_weight"] == 2 and "AP50" in capsys.readouterr().out


def test_compare_takes_results_of_another_method(finished_run, tmp_path, capsys):
    evaluate.main(["score", finished_run / "ground_truth.json", finished_run / "predictions.json", "--json"])
    result = write_file(tmp_path / "other-seed0.json", capsys.readouterr().out)
    assert re.search(
        r"fcos dg \| chosen \| other \|.*[+-]0.0 \(one seed",
        re.sub(" +", " ", compare_runs([finished_run, result], against="other")),
    )


def test_verdict_pairs_runs_and_pools_data_sets():
    from experiments import verdict

    def build_metrics(score):
        return {"map50": score, "probe": {"image": score, "instance": 0.6, "chance": 0.5}}

    results = {}
    for data, seed, score, gain in [("a", 0, 0.2, 0.01), ("a", 1, 0.4, 0.01), ("b", 0, 0.6, 0.03), ("b", 1, 0.8, 0.03)]:
        results[data, "baseline", seed] = build_metrics(score)
        results[data, "dg", seed] = build_metrics(score + gain)
        results[data, "alpha 5 = 1", seed] = build_metrics(score) if data == "a" else None
    rows = {(data, setting): cells for data, setting, *cells in verdict.build_table(results)}
    assert rows["a", "dg"] == ["31.0", "+1.0 (+1.0 to +1.0)", "0.31", "0.60", "0.50"]
    assert rows["a + b", "dg"][:2] == ["52.0", "+2.0 (+0.2 to +3.8)"]
    assert rows["a + b", "alpha 5 = 1"][0] == "2 of 4 diverged"
