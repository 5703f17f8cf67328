"""Reads finished runs and other methods' results, and groups those that differ only in seed and held-out domains."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import dg_common as dg

NOT_COMPARED = (*dg.ENVIRONMENT_SETTINGS, "seed", "target", "checkpoint", "predict", "export", "zooms")
DG_SETTINGS = ("alphas", "reversal", "schedule", "as_written")  # which a baseline does not use
# For each kind of change, the settings of a run without it
PLAIN_SETTINGS: dict[str, dg.Json] = {
    "method": {"method": "baseline", "model": None},
    "recipe": {"recipe": "paper"},
    "backbone": {"backbone": None},
}


class FinishedRun(NamedTuple):
    path: Path
    metadata: dg.Json  # config.json; empty for a file from evaluate.py score
    metrics: dg.Json
    epochs: list[dg.Json]
    seed: int

    @property
    def fold(self) -> str:
        """The domains that it was tested on."""
        return ",".join(self.metrics["images"])


class Group(NamedTuple):
    settings: dg.Json
    runs: dict[tuple[str, int], FinishedRun]  # by fold and seed


def split_result_name(path: Path) -> tuple[str, int]:
    """A file called METHOD-seedN.json has that seed; any other has seed 0."""
    match = re.fullmatch(r"(.*)[-_]seed(\d+)", path.stem)
    return (match[1], int(match[2])) if match else (path.stem, 0)


def read_runs(paths: Sequence[Path], omitted: list[Path]) -> list[FinishedRun]:
    """A directory of runs is searched. A path that gives no result is appended to `omitted`."""
    runs = []
    for path in paths:
        if path.is_file():
            metrics = dg.read_json(path) if path.suffix == ".json" else None
            if isinstance(metrics, dict) and {"map50", "counts", "per_domain"} <= metrics.keys():
                runs.append(FinishedRun(path, {}, metrics, [], split_result_name(path)[1]))
            else:
                omitted.append(path)
        elif path.is_dir() and not (path / "config.json").exists():
            directories = sorted(file.parent for file in path.rglob("config.json"))
            runs += read_runs(directories, omitted)
            omitted += [] if directories else [path]
        else:
            metadata = dg.read_run_metadata(path)
            if not (path / "metrics.json").exists():
                raise dg.InputError(f"{path} has not finished; continue it with --resume")
            lines = dg.read_text(path / "log.jsonl").splitlines() if (path / "log.jsonl").exists() else []
            metrics = dg.read_json(path / "metrics.json")
            if metrics["map50"] is None:
                raise dg.InputError(f"{path} was tested on images with no true box, so it has no mAP to compare")
            runs.append(
                FinishedRun(path, metadata, metrics, list(map(json.loads, lines)), metadata["settings"]["seed"])
            )
    return runs


def check_folds(runs: list[FinishedRun]) -> None:
    """Runs of one fold must have the same test data. Of a result file, only the counts can be compared."""

    def count_objects(run: FinishedRun) -> object:
        counts = run.metrics["counts"].items()
        return run.metrics["images"], {domain: sum(row["objects"] for row in rows.values()) for domain, rows in counts}

    first_runs: dict[str, FinishedRun] = {}
    for run in sorted(runs, key=lambda run: not run.metadata):
        first = first_runs.setdefault(run.fold, run)
        if run.metadata:
            is_same = first.metadata["data"][first.metrics["split"]] == run.metadata["data"][run.metrics["split"]]
        else:
            is_same = count_objects(first) == count_objects(run)
        if not is_same:
            raise dg.InputError(f"{first.path} and {run.path} were tested on different data of the same name")


def get_distinguishing_settings(run: FinishedRun, runs: list[FinishedRun]) -> dg.Json:
    """Return the settings that can tell a run from the others, without those that follow from its fold."""
    metadata = run.metadata
    if not metadata:
        return {"detector": split_result_name(run.path)[0], "method": ""}
    values = {"detector": metadata["script"].removeprefix("dg_")} | metadata["settings"]
    values |= {
        "model": metadata["model"] or None,
        "format": max(metadata["format"], 2),
        "processes": metadata["processes"],
    }
    values |= dict.fromkeys(metadata["derived"], "auto")
    others = [other.metadata for other in runs if other.fold == run.fold and other.metadata]
    values["sources"] = values["data"] = None
    if any(other["domains"] != metadata["domains"] for other in others):
        values["sources"] = ",".join(metadata["domains"])
    if any(
        other["domains"] == metadata["domains"] and other["data"]["train"] != metadata["data"]["train"]
        for other in others
    ):
        values["data"] = metadata["data"]["train"][:8]  # what was read, wherever it was
    unused = DG_SETTINGS if values["method"] == "baseline" else ()
    return {name: value for name, value in values.items() if name not in (*NOT_COMPARED, *unused)}


def group_runs(runs: list[FinishedRun]) -> dict[str, Group]:
    """Return the groups, named by the settings that tell them apart."""
    check_folds(runs)
    groups: dict[str, Group] = {}
    for run in runs:
        settings = get_distinguishing_settings(run, runs)
        group = groups.setdefault(json.dumps(settings, sort_keys=True), Group(settings, {}))
        if earlier := group.runs.get((run.fold, run.seed)):
            raise dg.InputError(f"{run.path} has the same settings and seed as {earlier.path}; leave one out")
        group.runs[run.fold, run.seed] = run

    def is_varied(name: str) -> bool:
        return len({str(group.settings[name]) for group in groups.values() if name in group.settings}) > 1

    def format_name(settings: dg.Json) -> str:
        shown = [name for name in settings if is_varied(name) and name not in ("detector", "method")]
        extras = [f"{name}={settings[name]}" for name in shown if settings[name] is not None]
        return " ".join([settings["detector"], settings["method"], *extras]).strip()

    named: dict[str, Group] = {}
    for group in groups.values():
        name = format_name(group.settings)
        named[f"{name} ({len(named) + 1})" if name in named else name] = group
    return dict(sorted(named.items()))


def find_counterpart(groups: dict[str, Group], group: Group, change: str) -> str | None:
    """Return the name of the group that differs from this one only in lacking the change."""
    expected = group.settings | PLAIN_SETTINGS[change]
    ignored = ["weights"] if change == "backbone" else []  # a backbone has its own
    for name, other in groups.items():
        is_match = all(expected.get(key) == value for key, value in other.settings.items() if key not in ignored)
        if is_match and other is not group and expected != group.settings:
            return name
    return None
