"""For benchmark.py: the speed of prediction from files, against the same weights in stock torchvision."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import dg_common as dg
from dg_support.prediction.inputs import find_images
from dg_support.runner import import_script
from experiments.time_training import measure_seconds


def time_prediction(
    run_directory: Path, image_directory: Path, precision: str, image_count: int = 80
) -> dict[str, str]:
    """The stock loop is torchvision's own forward pass with its own limits, in float32 and one image at a time."""
    script = import_script(run_directory)
    predictor = script.load(run_directory, precision=precision)
    config, device = predictor.config, predictor.device
    stock = script.build_detector(
        len(predictor.classes), config.size, config.image_size, predictor.checkpoint["detector"]
    )
    stock = stock.to(device, memory_format=torch.contiguous_format).eval()
    if script.__name__ == "dg_fcos":
        stock.topk_candidates, stock.detections_per_img = 1000, 100
    elif script.__name__ == "dg_frcnn":
        stock.roi_heads.detections_per_img, stock.roi_heads.score_thresh = 100, 0.05

    @torch.no_grad()
    def run_stock(paths: list[Path]) -> None:
        for path in paths:
            stock([to_tensor(Image.open(path).convert("RGB")).to(device)])[0]["boxes"].cpu()

    contenders: dict[str, Callable[[list[Path]], Any]] = {
        "stock": run_stock,
        "ours": predictor,
        "one image a call": lambda paths: [predictor(path) for path in paths],
    }
    paths = find_images(dg.expand_path(image_directory), defaultdict(list))[:image_count]
    for contender in contenders.values():
        contender(paths[:8])
    table = [[measure_seconds(partial(contender, paths)) for contender in contenders.values()] for _ in range(3)]
    seconds = dict(zip(contenders, np.median(table, axis=0), strict=True))
    return {
        "detector": script.__name__,
        "images/s": f"{len(paths) / seconds['ours']:.1f}",
        "speed / stock": f"{seconds['stock'] / seconds['ours']:.2f}",
        "with one image a call": f"{seconds['stock'] / seconds['one image a call']:.2f}",
    }
