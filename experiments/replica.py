"""For benchmark.py: a generated data set with GWHD's image count, image size, domains and density of objects."""

import csv
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import datasets

SIDE = 1024
SPLITS = {"train": (3657, 18), "val": (1476, 11), "test": (1382, 18)}  # images and domains
MEAN_BOXES, MAX_BOXES = 42, 190
DISTINCT_IMAGES = 64  # the others are copies with trailing bytes, since encoding a PNG is slow


def draw_image(seed: int) -> tuple[bytes, str]:
    """Return a noisy PNG of ellipses, and its BoxesString."""
    rng = np.random.default_rng(seed)
    count = MAX_BOXES if seed == 0 else min(MAX_BOXES, 1 + int(rng.gamma(3, MEAN_BOXES / 3)))
    sizes = rng.integers(40, 120, (count, 2))
    corners = rng.integers(0, SIDE - sizes)
    boxes = np.hstack([corners, corners + sizes]).tolist()
    image = Image.fromarray(rng.integers(20, 130, (48, 48, 3), np.uint8)).resize((SIDE, SIDE))
    for box in boxes:
        ImageDraw.Draw(image).ellipse(box, tuple(rng.integers(140, 230, 3).tolist()), "black", 2)
    file = io.BytesIO()
    Image.fromarray(np.asarray(image) + rng.integers(0, 8, (SIDE, SIDE, 3), np.uint8)).save(file, "PNG")
    return file.getvalue(), ";".join(" ".join(map(str, box)) for box in boxes)


def write_replica(directory: Path, fraction: float = 1.0) -> Path:
    """Write a `fraction` of the images, in the layout of the Zenodo release. All of them take about 12 GB."""
    (directory / "images").mkdir(parents=True)
    images = list(datasets.map_in_threads(draw_image, range(DISTINCT_IMAGES), datasets.count_workers()))
    rows = [
        (split, f"{split}_{index % domain_count}")
        for split, (image_count, domain_count) in SPLITS.items()
        for index in range(max(domain_count, round(fraction * image_count)))
    ]

    def write_image(index: int) -> None:
        (directory / f"images/{index}.png").write_bytes(images[index % DISTINCT_IMAGES][0] + bytes(index))

    list(datasets.map_in_threads(write_image, range(len(rows)), datasets.count_workers()))
    for split in SPLITS:
        with (directory / f"competition_{split}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image_name", "BoxesString", "domain"])
            for index, (row_split, domain) in enumerate(rows):
                if row_split == split:
                    writer.writerow([f"{index}.png", images[index % DISTINCT_IMAGES][1], domain])
    return directory
