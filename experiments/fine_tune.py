"""What do a few labelled images of a new site add to a checkpoint, and what does it forget of the old sites?

python experiments/fine_tune.py RUN DOMAIN [--images 10] [--draws 3] [flags for the script]

DOMAIN is one of the run's test domains. Each draw takes other images of it. Every model is scored on up to 40 images
of it that no draw took, and on the run's validation images.
"""

import argparse
import contextlib
import csv
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import datasets
import dg_common as dg
import evaluate
from dg_support.data.splits import load_any_splits
from dg_support.runner import import_script

MAX_SCORED_IMAGES = 40


def write_table(path: Path, splits: datasets.Splits, records: list[datasets.Record]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image_name", "BoxesString", "domain", "labels"])
        for record in records:
            boxes = ";".join(" ".join(map(str, box)) for box in record.boxes)
            writer.writerow([splits.get_name(record), boxes or "no_box", "new", ";".join(record.labels)])


def measure_draws(args: argparse.Namespace, flags: list[str], scratch: Path) -> list[list[object]]:
    script, settings = import_script(args.run), dg.read_run_metadata(args.run)["settings"]
    splits = load_any_splits(
        dg.Config(**{key: settings[key] for key in ("data", "root", "sources", "target", "classes")})
    )
    records = [record for record in splits.test if record.domain == args.domain]
    records = [records[index] for index in np.random.default_rng(0).permutation(len(records))]
    scored = records[args.draws * args.images :][:MAX_SCORED_IMAGES]
    if not scored:
        raise dg.InputError(f"{args.run} has only {len(records)} test images of {args.domain}; use fewer --draws")

    def score_run(directory: Path) -> list[str]:
        predictor = script.load(directory)
        parts = [datasets.Splits([], [], part, splits.classes, splits.root) for part in (scored, splits.val)]
        return [evaluate.format_percent(evaluate.score_checkpoint(predictor, part).metrics["map50"]) for part in parts]

    rows: list[list[object]] = [["draw", "new site", "old sites"], ["before", *score_run(args.run)]]
    for draw in range(args.draws):
        write_table(table := scratch / f"{draw}.csv", splits, records[draw * args.images :][: args.images])
        arguments = ["--data", table, "--root", splits.root, "--weights", args.run / "best.pt", *flags]
        rows.append([draw, *score_run(script.main([*arguments, "--out", scratch / str(draw)]).folder)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=dg.expand_path)
    parser.add_argument("domain")
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--draws", type=int, default=3)
    args, flags = parser.parse_known_args()
    with dg.exit_on_error(), tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        rows = measure_draws(args, flags, Path(scratch))
    print(dg.format_table(rows))


if __name__ == "__main__":
    main()
