"""Compares groups of runs: in the shapes of Tables 2, 3 and 4, or as a study that leaves each domain out."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

import dg_common as dg
from evaluate import CURVE_IOUS, RECALLS, format_percent

from .charts import Chart, build_chart
from .groups import PLAIN_SETTINGS, Group, find_counterpart, group_runs, read_runs
from .markup import Table, format_csv, format_latex, render_page

NOTE = (
    "In per cent: means over seeds, ± their standard deviation. A difference and the means beside it are over the "
    "seeds that both sides have, with the 95% interval of the paired differences."
)
STUDENT = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228]  # 97.5% quantiles, 1 to 10 degrees
CSV_METRICS = ("map50", "map75", "map50_95", "worst_domain_map50", "ada", "count_error", "count_bias")

type Groups = dict[str, Group]
type Pairs = dict[tuple[str, str], str]  # (a group, a kind of change) -> the group that it is compared with


def format_spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return format_percent(values[0] if values else None)
    return f"{format_percent(fmean(values))} ± {format_percent(stdev(values))}"


def format_paired(differences: Sequence[float]) -> str:
    """Return the mean of the differences, in points, with Student's 95% interval."""
    if not differences:
        return "-"
    mean = 100 * fmean(differences)
    degrees = len(differences) - 1
    if not degrees:
        return f"{mean:+.1f} (one seed: noise unknown)"
    quantile = STUDENT[degrees - 1] if degrees <= 10 else 1.96 + 2.372 / degrees + 3.1 / degrees**2  # within 0.001
    margin = 100 * quantile * stdev(differences) / math.sqrt(len(differences))
    verdict = ", within noise" if abs(mean) <= margin else ""
    return f"{mean:+.1f} ({mean - margin:+.1f} to {mean + margin:+.1f}){verdict}"


def collect_by_seed(
    group: Group, folds: Sequence[str], domain: str | None = None, reduce: Callable[..., float] = fmean
) -> dict[int, float]:
    """Return the mAP50, of all images or of one domain, for each seed that was run on all of these folds."""
    values = {
        key: run.metrics["per_domain"][domain] if domain else run.metrics["map50"] for key, run in group.runs.items()
    }
    seeds = sorted({seed for _, seed in values if all((fold, seed) in values for fold in folds)})
    return {seed: reduce([values[fold, seed] for fold in folds]) for seed in seeds}


def collect_shared_seeds(a: Group, b: Group, folds: Sequence[str], domain: str | None = None) -> np.ndarray:
    """Return the two groups' mAP50 [2, seeds]."""
    first, second = collect_by_seed(a, folds, domain), collect_by_seed(b, folds, domain)
    return np.array([[values[seed] for seed in first if seed in second] for values in (first, second)])


def find_pairs(groups: Groups, against: str | None) -> Pairs:
    if not against:
        pairs = {
            (name, change): find_counterpart(groups, groups[name], change)
            for name in groups
            for change in PLAIN_SETTINGS
        }
        return {key: other for key, other in pairs.items() if other}
    by_path = {run.path.resolve(): name for name, group in groups.items() for run in group.runs.values()}
    reference = against if against in groups else by_path.get(Path(against).resolve())
    if not reference:
        raise dg.InputError(f"--against {against}: give a run's directory, or one of: {'; '.join(groups)}")
    return {(name, "chosen"): reference for name in groups if name != reference}


def build_class_table(groups: Groups, classes: list[str]) -> Table:
    table = [["run", "seeds", *classes, "mAP50", "mAP50:95"]]
    for name, group in groups.items():
        results = [run.metrics for run in group.runs.values()]
        means = [fmean(metrics["per_class"].get(label, math.nan) for metrics in results) for label in classes]
        overall = [format_spread([metrics[key] for metrics in results]) for key in ("map50", "map50_95")]
        table.append([name, str(len(results)), *map(format_percent, means), *overall])
    return table


def build_domain_table(groups: Groups, pairs: Pairs, fold: str, metrics: dg.Json) -> Table:
    def format_cell(name: str, domain: str | None) -> str:
        if other := pairs.get((name, "method")) or pairs.get((name, "chosen")):
            values, other_values = collect_shared_seeds(groups[name], groups[other], [fold], domain)
            if len(values):
                return f"{format_percent(values.mean())} ({100 * (values - other_values).mean():+.1f})"
        return format_percent(fmean(collect_by_seed(groups[name], [fold], domain).values()))

    table = [["domain", "images", *groups]]
    for domain in [*metrics["per_domain"], None]:
        image_count = metrics["images"][domain] if domain else sum(metrics["images"].values())
        table.append([domain or "all images", str(image_count), *(format_cell(name, domain) for name in groups)])
    return table


def build_study_table(groups: Groups, folds: list[str]) -> Table:
    table = [["run", *folds, "mean", "worst"]]
    for name, group in groups.items():
        columns = [collect_by_seed(group, [fold]) for fold in folds]
        columns += [collect_by_seed(group, folds), collect_by_seed(group, folds, reduce=min)]
        table.append([name, *(format_spread([*column.values()]) for column in columns)])
    return table


def build_differences_table(groups: Groups, pairs: Pairs, folds: list[str]) -> Table:
    """Each row compares a group with another: by default, with the one that differs from it in one setting alone."""

    def format_minutes(group: Group) -> str:
        return f"{fmean(sum(entry['seconds'] for entry in run.epochs) for run in group.runs.values()) / 60:.1f}"

    single_folds = folds if len(folds) > 1 else []
    table = [
        ["run", "change", "against", "seeds", "mAP50", "the other's", "difference", *single_folds, "minutes a run"]
    ]
    for (name, change), other in pairs.items():
        a, b = groups[name], groups[other]
        values, other_values = collect_shared_seeds(a, b, folds)
        cells = [str(len(values)), format_spread(values.tolist()), format_spread(other_values.tolist())]
        cells.append(format_paired((values - other_values).tolist()))
        cells += [format_paired(np.subtract(*collect_shared_seeds(a, b, [fold])).tolist()) for fold in single_folds]
        table.append([name, change, other, *cells, f"{format_minutes(b)} to {format_minutes(a)}"])
    return table


def build_probe_table(groups: Groups) -> Table:
    table = [["run", "map points", "instances", "chance"]]
    for name, group in groups.items():
        if probes := [run.metrics["probe"] for run in group.runs.values() if run.metrics.get("probe")]:
            cells = [format_spread([probe[level] for probe in probes]) for level in ("image", "instance")]
            table.append([name, *cells, format_percent(fmean(probe["chance"] for probe in probes))])
    return table


def build_csv_rows(groups: Groups) -> list[list[object]]:
    """Return a row for each run, with one number in each cell after the names."""
    rows = []
    for name, group in groups.items():
        for (fold, seed), run in sorted(group.runs.items()):
            row = {"run": name, "fold": fold, "seed": seed} | {key: run.metrics[key] for key in CSV_METRICS}
            row |= {
                f"probe_{key}": (run.metrics.get("probe") or {}).get(key) for key in ("image", "instance", "chance")
            }
            row |= {f"ap50_class_{key}": value for key, value in run.metrics["per_class"].items()}
            rows.append(row | {f"map50_domain_{key}": value for key, value in run.metrics["per_domain"].items()})
    header = list(dict.fromkeys(key for row in rows for key in row))
    return [[*header], *([row.get(key) for key in header] for row in rows)]


def build_charts(groups: Groups) -> list[Chart]:
    charts = []
    for iou in map(str, CURVE_IOUS):
        curves = {name: [run.metrics["curves"][iou] for run in group.runs.values()] for name, group in groups.items()}
        lines = {name: (RECALLS, np.mean(values, axis=0)) for name, values in curves.items()}
        charts.append(build_chart(f"Precision at IoU {iou}", "recall", lines, y_max=1))
    validation = {}
    for name, group in groups.items():  # as far as every run of a group went
        epochs = list(zip(*(run.epochs for run in group.runs.values()), strict=False))
        if len(epochs) > 1:
            validation[name] = range(1, len(epochs) + 1), [fmean(entry["val_map50"] for entry in row) for row in epochs]
    return [*charts, build_chart("Validation mAP50", "epoch", validation, y_max=1)] if validation else charts


def compare_runs(
    paths: Sequence[Path],
    html_path: Path | None = None,
    csv_path: Path | None = None,
    latex_path: Path | None = None,
    against: str | None = None,
) -> str:
    """Return the comparison as Markdown, and write it in each format that has a path."""
    omitted: list[Path] = []
    runs = read_runs(paths, omitted)
    if not runs:
        raise dg.InputError(f"there is no run or result of evaluate.py score --json in {', '.join(map(str, paths))}")
    groups = group_runs(runs)
    folds = sorted({run.fold for run in runs})
    pairs = find_pairs(groups, against)
    if len(folds) > 1:
        tables = {"mAP50 by held-out domain": build_study_table(groups, folds)}
    else:
        tables = {"AP50 by class": build_class_table(groups, list(runs[0].metrics["per_class"]))}
        tables["mAP50 by domain"] = build_domain_table(groups, pairs, folds[0], runs[0].metrics)
    if pairs:
        tables["The effect of each change"] = build_differences_table(groups, pairs, folds)
    if len(probe_table := build_probe_table(groups)) > 1:
        tables["Accuracy of a linear probe for the source domain"] = probe_table
    notes = [NOTE, *(f"Not compared, since it holds no run or result: {path}" for path in omitted)]
    if csv_path:
        dg.write_text(csv_path, format_csv(build_csv_rows(groups)))
    if latex_path:
        dg.write_text(latex_path, "".join(f"% {title}\n{format_latex(table)}\n\n" for title, table in tables.items()))
    if html_path:
        title = f"Comparison of {len(runs)} runs"
        dg.write_text(
            html_path,
            render_page("comparison.html", title=title, notes=notes, tables=tables, charts=build_charts(groups)),
        )
    return "\n\n".join([*notes, *(f"### {title}\n\n{dg.format_table(table)}" for title, table in tables.items())])
