"""What do the paper's terms add to FCOS on a left-out source domain, and how far do they align the features?

python experiments/verdict.py --data gwhd CELLS --root WHEAT --out DIR [--jobs 4] [flags for dg_fcos.py]

Seed N leaves out the Nth source; a set's test split is never scored. Finished runs are skipped, others resumed, and
one that was made with other settings is refused.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from urllib.parse import quote

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dg_common as dg
import dg_fcos
from dg_support.data.splits import load_any_splits
from dg_support.reports.comparison import format_paired
from evaluate import format_percent
from experiments import variants

type Results = dict[tuple[str, str, int], dg.Json | None]  # (data, setting, seed) -> metrics, or None if it diverged

PAPER_RATE = "--lr 0.0001"
SLOW_BASELINE = "baseline, paper's rate"
SETTINGS = {
    "baseline": "--method baseline",
    "dg": "--method dg",
    "alpha 5 = 0.01": "--alphas 0.5 0.5 0.5 0.05 0.01",
    "alpha 5 = 0.1": "--alphas 0.5 0.5 0.5 0.05 0.1",
    "alpha 5 = 1": "--alphas 0.5 0.5 0.5 0.05 1",
    "GRL 0.1, bounded logits": "--as-written --variant bounded",
    "baseline, two steps": "--method baseline --variant two-steps",
    SLOW_BASELINE: f"--method baseline {PAPER_RATE}",
    "as written, paper's rate": f"--as-written {PAPER_RATE}",
}


class Job(NamedTuple):
    data: str
    setting: str
    seed: int
    flags: list[str]
    directory: Path


def run_job(job: Job) -> dg.Json | None:
    """Return the run's metrics, or None if it diverged."""
    log_path = job.directory.with_name(f"{job.directory.name}.log")
    if log_path.exists() and "training diverged" in log_path.read_text():
        return None
    argv = [*job.flags, "--out", str(job.directory)]
    if (job.directory / "config.json").exists():
        argv.append("--resume")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("a") as log, contextlib.redirect_stdout(log):
        try:
            variants.main(argv) if "--variant" in argv else dg_fcos.main(argv)
        except SystemExit as error:
            print(error.code)
            if "training diverged" not in str(error.code):
                raise dg.InputError(f"{job.directory}: {error.code}") from error
            return None
    for checkpoint in job.directory.glob("*.pt"):  # only the metrics are needed
        checkpoint.unlink()
    return dg.read_json(job.directory / "metrics.json")


def build_row(results: Results, setting: str, folds: list[tuple[str, int]]) -> list[str]:
    """Return the figures of one setting over these (data, seed), each run paired with its own baseline."""
    runs = {(data, seed): metrics for data, seed in folds if (metrics := results[data, setting, seed])}
    if len(runs) < len(folds):
        return [f"{len(folds) - len(runs)} of {len(folds)} diverged", *["-"] * 4]
    reference = "baseline"
    if PAPER_RATE in SETTINGS[setting] and any(name == SLOW_BASELINE for _, name, _ in results):
        reference = SLOW_BASELINE
    differences = [
        run["map50"] - baseline["map50"]
        for (data, seed), run in runs.items()
        if setting != reference and (baseline := results[data, reference, seed])
    ]
    score = format_percent(fmean(run["map50"] for run in runs.values()))
    probes = [f"{fmean(run['probe'][key] for run in runs.values()):.2f}" for key in ("image", "instance", "chance")]
    return [score, format_paired(differences), *probes]


def build_table(results: Results) -> list[list[str]]:
    """Return a row for each data set and setting and, with several sets, for each setting over all of them."""
    names, settings, seeds = (list(dict.fromkeys(column)) for column in zip(*results, strict=True))
    groups = [[name] for name in names]
    if len(names) > 1:
        groups.append(names)
    table = [["data", "setting", "mAP50", "difference (95% interval)", "probe: map", "probe: instances", "chance"]]
    for group, setting in itertools.product(groups, settings):
        table.append([" + ".join(group), setting, *build_row(results, setting, list(itertools.product(group, seeds)))])
    return table


def main(argv: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--root", help="the directory of the paper's set that --data names")
    parser.add_argument("--out", type=dg.expand_path, required=True, help="holds the runs")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--skip", nargs="+", choices=list(SETTINGS)[1:], default=[], help="settings not to run")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args, extra_flags = parser.parse_known_args(argv)
    with dg.exit_on_error():
        jobs = []
        for data in args.data:
            root = args.root if data in dg.PAPER_SETS else None
            domains = load_any_splits(dg.Config(data=data, root=root)).domains
            for seed in args.seeds:
                flags = ["--data", data, *(["--root", root] if root else []), "--seed", str(seed), *extra_flags]
                flags.append(f"--target={domains[seed % len(domains)]}")
                for setting in (name for name in SETTINGS if name not in args.skip):
                    directory = args.out / Path(data).stem / f"{quote(setting, safe='')}-{seed}"
                    jobs.append(Job(Path(data).stem, setting, seed, flags + SETTINGS[setting].split(), directory))
        with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
            results = dict(zip((job[:3] for job in jobs), pool.imap(run_job, jobs), strict=True))
    print(dg.format_table(build_table(results), name_columns=2))


if __name__ == "__main__":
    main()
