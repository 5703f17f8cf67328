"""Leaves each domain out in turn, and prints what each method, recipe and backbone scores on it.

python experiments/study.py dg_fcos --data DIR [--methods baseline dg] [--recipes paper strong] [its flags]

Finished runs are skipped and others resumed.
"""

import argparse
import itertools
import sys
from pathlib import Path
from urllib.parse import quote

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import datasets
import dg_common as dg
from dg_support.data.splits import load_any_splits
from dg_support.reports.comparison import compare_runs
from dg_support.runner import complete_run


def parse_arguments(argv: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("script", help="dg_fcos, dg_frcnn, dg_yolov3, or the path of any script of their shape")
    parser.add_argument("--data", required=True)
    parser.add_argument("--root")
    parser.add_argument("--sources", help="use only these domains, joined by commas")
    help_targets = "what to leave out in turn (default: each source). A,B is two at once; test is the set's test split"
    parser.add_argument("--targets", "--target", nargs="+", help=help_targets)
    parser.add_argument("--methods", "--method", nargs="+", help="default: baseline and dg")
    parser.add_argument("--recipes", "--recipe", nargs="+", choices=["paper", "strong"], default=["paper"])
    parser.add_argument("--seeds", "--seed", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--backbones", "--backbone", nargs="+", default=["paper"], help="timm's names, or paper")
    parser.add_argument("--weights", help="the initial weights with the paper's backbone")
    parser.add_argument("--out", type=dg.expand_path, help="holds the runs (default: runs/study-DATA)")
    parser.add_argument("--dry-run", action="store_true", help="list the commands that are still to run")
    return parser.parse_known_args(argv)


def list_folds(args: argparse.Namespace) -> dict[str, list[str]]:
    """Return each target, with the sources that it leaves."""
    if args.data == "driving":
        domains = (
            datasets.parse_domain_names("--sources", args.sources, datasets.DRIVING_SETS) or datasets.DRIVING_SETS[:4]
        )
    else:
        data = load_any_splits(dg.Config(data=args.data, root=args.root, sources=args.sources))
        domains = data.domains
    result = {}
    for target in args.targets or domains:
        held_out = {name.strip().casefold() for name in [target, *target.split(",")]}
        result[target] = [domain for domain in domains if domain.casefold() not in held_out]
        if not result[target]:
            raise dg.InputError(f"without {target}, no domain is left to train on")
    return result


def main(argv: list[str] | None = None) -> None:
    args, extra = parse_arguments(argv)
    out = args.out or Path("runs", f"study-{Path(args.data).stem}")
    with dg.exit_on_error():
        sources = list_folds(args)
        methods = args.methods or (["baseline", "dg"] if min(map(len, sources.values())) > 1 else ["baseline"])
        directories = []
        plan = itertools.product(args.seeds, sources, args.backbones, args.recipes, methods)
        for seed, target, backbone, recipe, method in plan:
            flags = ["--data", args.data, f"--target={target}", "--recipe", recipe, "--method", method]
            if args.root:
                flags += ["--root", args.root]
            if args.sources:
                flags.append(f"--sources={','.join(sources[target])}")
            parts = [Path(args.script).stem.removeprefix("dg_"), method, recipe, str(seed)]
            if backbone != "paper":
                flags += ["--backbone", backbone]
                parts.insert(-1, backbone)
            elif args.weights:
                flags += ["--weights", args.weights]
            directory = out / quote(f"without-{target}", safe=",") / quote("-".join(parts), safe="")
            directories.append(
                complete_run(args.script, [*flags, "--seed", str(seed), *extra], directory, args.dry_run)
            )
        if not args.dry_run:
            print(compare_runs(directories, out / "comparison.html"))


if __name__ == "__main__":
    main()
