"""Times the product. The contenders alternate within one run, and the results are ratios. Use an idle machine.

python experiments/benchmark.py gwhd [--weights RESNET50]        # on a GPU: all figures, on generated data (12 GB)
python experiments/benchmark.py step [flags for the scripts]     # training, against two stock torchvision loops
python experiments/benchmark.py predict RUN IMAGES               # load(), against stock torchvision
python experiments/benchmark.py metrics official_test.csv        # scoring, against pycocotools
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dg_common as dg
from experiments.replica import write_replica
from experiments.time_prediction import time_prediction
from experiments.time_scoring import time_evaluators
from experiments.time_training import time_command, time_contenders

DETECTORS = ["fcos", "frcnn", "yolov3"]


def time_gwhd(args: argparse.Namespace, extra_flags: list[str], scratch: Path) -> Iterator[list[dict[str, str]]]:
    """Yield the tables of training steps, of whole commands and of prediction, with the gwhd presets."""
    root = write_replica(scratch / "gwhd", args.fraction)
    common = ["--data", "gwhd", "--root", str(root), *extra_flags]
    flags = {name: [*common, "--weights", "none" if name == "yolov3" else args.weights] for name in args.detectors}
    yield time_contenders(args.detectors, flags, args.compile, args.seconds)
    name = args.detectors[0]
    switches = ["--no-compile", "--compile"] if args.compile else ["--no-compile"]
    yield [time_command(name, [*flags[name], switch], scratch / switch) for switch in switches]
    yield [time_prediction(scratch / switches[0], root / "images", "auto", round(256 * args.fraction) + 8)]


def main(argv: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    gwhd, step = (commands.add_parser(name, allow_abbrev=False) for name in ("gwhd", "step"))
    for command in (gwhd, step):
        command.add_argument("--detectors", nargs="+", choices=DETECTORS, default=DETECTORS)
        command.add_argument("--seconds", type=float, default=3, help="to time each contender for")
        command.add_argument("--compile", action=argparse.BooleanOptionalAction, default=command is gwhd)
    gwhd.add_argument("--weights", default="imagenet", help="ResNet-50's, for FCOS and Faster R-CNN")
    gwhd.add_argument("--fraction", type=float, default=1, help="of GWHD's images to generate")
    predict = commands.add_parser("predict")
    predict.add_argument("run", type=dg.expand_path)
    predict.add_argument("images", type=dg.expand_path)
    predict.add_argument("--precision", default="auto")
    commands.add_parser("metrics").add_argument("table", type=dg.expand_path)
    args, flags = parser.parse_known_args(argv)
    with dg.exit_on_error(), tempfile.TemporaryDirectory() as scratch:
        if args.command == "gwhd":
            tables = time_gwhd(args, flags, Path(scratch))
        elif args.command == "step":
            tables = iter(
                [time_contenders(args.detectors, dict.fromkeys(DETECTORS, flags), args.compile, args.seconds)]
            )
        elif args.command == "predict":
            tables = iter(
                [[time_prediction(args.run if args.run.is_dir() else args.run.parent, args.images, args.precision)]]
            )
        else:
            tables = iter([time_evaluators(args.table, Path(scratch))])
        for rows in tables:
            print(dg.format_table([list(rows[0]), *(list(row.values()) for row in rows)]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
