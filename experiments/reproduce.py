"""Runs the paper's recipe for one of its Tables 2 to 6, and prints our figures beside the paper's.

python experiments/reproduce.py 3 --root DIR --detectors fcos --seeds 0 1 2 [--dry-run] [flags for the scripts]

Finished runs are skipped and others resumed. Tables 2, 3 and 4 share the runs that they have in common.
"""

import argparse
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dg_common as dg
from dg_support.reports.comparison import compare_runs, format_spread
from dg_support.reports.markup import Table
from dg_support.runner import complete_run

DETECTORS = ["fcos", "yolov3", "frcnn"]
# The paper's mAP50. Table 2: Single-best, Source-combined, ours and Oracle, by target.
TABLE_2 = {
    "fcos": {
        "idd": (20.39, 24.65, 24.90, 43.87),
        "acdc": (22.05, 30.39, 30.93, 22.92),
        "bdd10k": (28.10, 32.75, 32.10, 32.20),
        "cityscapes": (35.34, 41.54, 42.02, 42.38),
    },
    "yolov3": {
        "idd": (9.17, 13.92, 14.43, 33.54),
        "acdc": (16.00, 21.20, 22.29, 13.44),
        "bdd10k": (18.00, 22.72, 24.07, 17.28),
        "cityscapes": (19.70, 28.02, 28.17, 25.87),
    },
    "frcnn": {
        "idd": (28.21, 30.03, 30.38, 44.37),
        "acdc": (29.81, 34.75, 36.00, 39.59),
        "bdd10k": (30.14, 34.72, 35.31, 36.02),
        "cityscapes": (38.06, 42.57, 44.36, 52.42),
    },
}
# fmt: off
TABLE_3 = {  # baseline and DG for each of DETECTORS
    "UQ_7":       (71.90, 77.47, 56.10, 59.25, 66.45, 75.85),
    "UQ_8":       (49.36, 52.25, 35.44, 38.10, 48.04, 52.88),
    "UQ_9":       (50.75, 56.09, 37.09, 39.29, 51.08, 55.70),
    "UQ_10":      (53.81, 54.98, 35.06, 38.92, 52.95, 57.35),
    "UQ_11":      (42.83, 43.96, 25.87, 28.80, 38.71, 43.40),
    "Terraref_1": (17.04, 12.17,  8.97,  4.50, 20.86, 18.02),
    "Terraref_2": ( 5.81,  9.21,  9.48, 12.50,  3.52,  4.50),
    "KSU_1":      (61.17, 63.12, 52.20, 58.08, 62.75, 62.45),
    "KSU_2":      (65.54, 70.12, 50.05, 52.20, 67.02, 68.08),
    "KSU_3":      (58.81, 63.91, 51.59, 56.78, 64.60, 64.40),
    "KSU_4":      (55.37, 61.08, 44.56, 42.10, 58.15, 56.93),
    "CIMMYT_1":   (50.89, 54.23, 31.00, 37.12, 54.83, 54.65),
    "CIMMYT_2":   (74.34, 74.59, 50.63, 52.23, 68.13, 71.70),
    "CIMMYT_3":   (49.24, 49.25, 35.01, 39.12, 47.56, 47.84),
    "Ukyoto_1":   (52.90, 55.82, 39.31, 42.62, 48.91, 54.55),
    "NAU_2":      (88.80, 88.64, 70.43, 73.15, 82.98, 86.63),
    "NAU_3":      (91.41, 91.51, 76.45, 78.12, 86.00, 90.14),
    "ARC_1":      (70.55, 72.14, 52.03, 56.62, 70.81, 74.49),
}
# fmt: on
TABLE_4 = {  # baseline, BBA, CCA and both, by target
    "fcos": {
        "gwhd": (59.24, 59.45, 59.85, 60.67),
        "idd": (24.65, 24.73, 24.70, 24.90),
        "acdc": (30.39, 30.42, 30.51, 30.93),
    },
    "yolov3": {
        "gwhd": (44.44, 45.62, 45.12, 46.54),
        "idd": (13.92, 13.99, 14.02, 14.43),
        "acdc": (21.20, 21.52, 21.75, 22.29),
    },
    "frcnn": {
        "gwhd": (56.24, 56.80, 56.54, 57.42),
        "idd": (30.03, 30.10, 30.19, 30.38),
        "acdc": (34.75, 35.12, 35.25, 36.00),
    },
}
TABLE_5 = {"baseline": 30.55, "dg": 35.12}  # its row "WQT-only" is YOLOv3 trained on the water types without DG
TABLE_6 = {"cityscapes": 46.6, "foggy": 35.0, "bdd100k": 24.9}


class Row(NamedTuple):
    """One figure of the paper. It is the best over `sources`, of which only Single-best has several."""

    detector: str
    target: str
    title: str
    method: str
    paper: float
    sources: tuple[str, ...] = ("",)  # "" leaves them to the script


def list_rows(table: int, detector: str) -> list[Row]:
    rows = []
    if table == 2:
        for target, (single, combined, ours, oracle) in TABLE_2[detector].items():
            others = tuple(name for name in TABLE_2[detector] if name != target)
            rows += [
                Row(detector, target, "Single-best", "baseline", single, others),
                Row(detector, target, "Source-combined", "baseline", combined),
                Row(detector, target, "DG", "dg", ours),
                Row(detector, target, "Oracle", "baseline", oracle, (target,)),
            ]
    elif table in (3, 4):
        for target, figures in TABLE_4[detector].items():
            for method, paper in zip(("baseline", "bba", "cca", "dg"), figures, strict=True):
                if table == 4 or (target == "gwhd" and method in ("baseline", "dg")):
                    rows.append(Row(detector, target, method, method, paper))
    elif table == 5 and detector == "yolov3":
        rows = [Row(detector, "urpc", method, method, paper) for method, paper in TABLE_5.items()]
    elif table == 6 and detector == "frcnn":
        for target, paper in TABLE_6.items():
            rows.append(Row(detector, target, "DG", "dg", paper, (",".join(n for n in TABLE_6 if n != target),)))
    return rows


def run_row(row: Row, sources: str, seed: int, args: argparse.Namespace, extra: list[str]) -> Path:
    flags = ["--data", "driving", "--target", row.target]
    if row.target in ("gwhd", "urpc"):
        flags = ["--data", row.target]
    if sources:
        flags += ["--sources", sources]
    if args.root:
        flags += ["--root", str(args.root)]
    flags += ["--method", row.method, "--seed", str(seed), *extra]
    name = "-".join(filter(None, [row.detector, row.method, sources, str(seed)]))
    return complete_run(f"dg_{row.detector}", flags, args.out / row.target / name, args.dry_run)


def read_scores(directories: list[Path], domain: str | None = None) -> list[float]:
    results = [dg.read_json(directory / "metrics.json") for directory in directories]
    return [result["per_domain"][domain] if domain else result["map50"] for result in results]


def build_domain_table(chosen: dict[Row, list[Path]]) -> Table:
    """Table 3, for the domains that were tested."""
    any_run = next(iter(chosen.values()))[0]
    tested = list(dg.read_json(any_run / "metrics.json")["per_domain"])
    columns = [["domain", *tested, "all images"]]
    for row, directories in chosen.items():
        column = 2 * DETECTORS.index(row.detector) + (1 if row.method == "dg" else 0)
        ours = [format_spread(read_scores(directories, domain)) for domain in tested]
        papers = [f"{TABLE_3[domain][column]:.2f}" if domain in TABLE_3 else "-" for domain in tested]
        columns.append([f"{row.detector} {row.title}", *ours, format_spread(read_scores(directories))])
        columns.append(["paper", *papers, f"{row.paper:.2f}"])
    return [list(cells) for cells in zip(*columns, strict=True)]


def build_row_table(chosen: dict[Row, list[Path]]) -> Table:
    table = [["detector", "target", "method", "ours", "paper"]]
    for row, directories in chosen.items():
        table.append([row.detector, row.target, row.title, format_spread(read_scores(directories)), f"{row.paper:.2f}"])
    return table


def main(argv: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("table", type=int, choices=range(2, 7))
    parser.add_argument("--root", type=dg.expand_path, help="a directory that holds the table's data sets")
    parser.add_argument("--detectors", nargs="+", choices=DETECTORS, default=DETECTORS)
    parser.add_argument("--targets", nargs="+", help="only these parts of the table, such as gwhd or idd")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=dg.expand_path, default="runs/paper", help="holds the runs (default: runs/paper)")
    parser.add_argument("--dry-run", action="store_true", help="list the commands that are still to run")
    args, extra = parser.parse_known_args(argv)
    rows = [row for detector in args.detectors for row in list_rows(args.table, detector)]
    rows = [row for row in rows if not args.targets or row.target in args.targets]
    if not rows:
        parser.error(f"Table {args.table} has no figure for these detectors and targets")
    with dg.exit_on_error():
        runs = {row: [[run_row(row, s, seed, args, extra) for seed in args.seeds] for s in row.sources] for row in rows}
        if args.dry_run:
            return
        chosen = {
            row: max(candidates, key=lambda directories: sum(read_scores(directories)))
            for row, candidates in runs.items()
        }
        for target in dict.fromkeys(row.target for row in rows):
            directories = [directory for row in rows if row.target == target for directory in chosen[row]]
            print(f"## {target}\n\n{compare_runs(directories, args.out / f'table-{args.table}-{target}.html')}\n")
        text = (
            dg.format_table(build_domain_table(chosen))
            if args.table == 3
            else dg.format_table(build_row_table(chosen), name_columns=3)
        )
        print(f"## Table {args.table}: mAP50 beside the paper's\n\n{text}")
        if extra:
            print(f"\nOurs ran with {shlex.join(extra)}; the paper's figures are for its own recipe and the full data.")


if __name__ == "__main__":
    main()
