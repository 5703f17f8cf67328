"""Does a checkpoint count the same objects in mosaics and enlarged copies of its images?

python experiments/new_camera.py RUN IMAGES [--images 16]

IMAGES is a directory of images like those that the checkpoint was trained on. Those of the commonest size are used.
"""

import argparse
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import datasets
import dg_common as dg
from dg_support.prediction.inputs import find_images
from dg_support.runner import import_script


def stitch_images(images: Sequence[Image.Image], column_count: int) -> Image.Image:
    width, height = images[0].size
    mosaic = Image.new("RGB", (column_count * width, len(images) // column_count * height))
    for index, image in enumerate(images):
        mosaic.paste(image, (index % column_count * width, index // column_count * height))
    return mosaic


def build_variants(images: list[Image.Image]) -> dict[str, list[Image.Image]]:
    width, height = images[0].size
    return {
        "as they are": images,
        "one mosaic": [stitch_images(images, 4)],
        "2x2 mosaics": [stitch_images(group, 2) for group in itertools.batched(images, 4)],
        "rows of four": [stitch_images(group, 4) for group in itertools.batched(images, 4)],
        "enlarged twice": [image.resize((2 * width, 2 * height)) for image in images],
        "enlarged four times": [image.resize((4 * width, 4 * height)) for image in images],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=dg.expand_path)
    parser.add_argument("directory", type=dg.expand_path)
    parser.add_argument("--images", type=int, default=16, help="how many to use, a multiple of 4")
    args = parser.parse_args()
    with dg.exit_on_error():
        by_size = defaultdict(list)
        for path in find_images(args.directory, defaultdict(list)):
            with datasets.open_image(path) as image:
                by_size[image.size].append(path)
        paths = max(by_size.values(), key=len)[: args.images]
        if len(paths) < 4:
            raise dg.InputError(f"{args.directory}: four or more images of one size are needed")
        predictor = import_script(args.run if args.run.is_dir() else args.run.parent).load(args.run)
        rows = [["images", "counted", "readings"]]
        for name, images in build_variants(list(map(datasets.read_image, paths[: len(paths) // 4 * 4]))).items():
            results = predictor(images)
            readings = Counter(f"{result['reading']} at {result['scale']:.2g}" for result in results)
            count = sum(len(result["boxes"]) for result in results)
            rows.append([name, str(count), ", ".join(f"{n} {reading}" for reading, n in readings.most_common())])
    print(dg.format_table(rows))


if __name__ == "__main__":
    main()
