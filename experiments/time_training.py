"""For benchmark.py: the speed of training from files, against two stock torchvision loops."""

import importlib
import itertools
import json
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import datasets
import dg_common as dg

MAX_IMAGES = 288  # for the steady state; our loader has decoded them all before the timing starts
WARMUP_STEPS = 8
LEARNING_RATE = 1e-6  # so low that the contenders' weights, and with them Faster R-CNN's proposals, stay alike

type Step = Callable[[], object]


def prepare_run(name: str, flags: list[str]) -> tuple[Any, dg.Config, datasets.Splits, dg.InitialWeights]:
    script = importlib.import_module(f"dg_{name}")
    config = dg.parse_config(flags, script.__name__, script.PRESETS)
    weights = script.read_weights(config.weights, config.size)
    if config.find_extension():
        config, splits, weights = dg.import_support("training", "this benchmark").plan_training(config, weights)
    else:
        splits = datasets.load_splits(config.data, config.root, config.sources, config.target)
    return (
        script,
        replace(config, lr=LEARNING_RATE, flip=True),
        replace(splits, train=splits.train[:MAX_IMAGES]),
        weights,
    )


def build_our_step(name: str, flags: list[str], method: str, compile: bool) -> Step:
    script, config, splits, weights = prepare_run(name, flags)
    device = dg.choose_device(config.device)
    torch.manual_seed(0)
    detector = script.build_detector(len(splits.classes), config.size, config.image_size, weights)
    model_class: Any = next(child for child in dg.Model.__subclasses__() if child.__module__ == script.__name__)
    model = model_class(detector, len(splits.domains), method=method).to(device)
    trainer = dg.build_trainer(model, replace(config, compile=compile), len(splits.train))
    dataset = datasets.TrainingDataset(splits, config, pin_memory=device.type == "cuda")
    list(datasets.map_in_threads(dataset.read_pixels, range(len(dataset)), datasets.count_workers()))
    sampler = dg.DomainSampler(dataset.domains, config.batch_size, 10**6, with_seeds=True)
    batches = iter(datasets.ThreadedDataLoader(dataset, sampler, config.workers))
    return lambda: trainer.step(next(batches))


class StockDataset(torch.utils.data.Dataset[tuple[Tensor, dict[str, Tensor]]]):
    def __init__(self, splits: datasets.Splits, as_bytes: bool) -> None:
        self.splits = splits
        self.convert = pil_to_tensor if as_bytes else to_tensor

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        record = self.splits.train[index]
        labels = torch.tensor([self.splits.classes.index(name) + 1 for name in record.labels], dtype=torch.long)
        return self.convert(Image.open(record.path).convert("RGB")), {
            "boxes": torch.tensor(record.boxes),
            "labels": labels,
        }


def build_stock_detector(name: str, num_classes: int, image_size: int, state: dg.State) -> nn.Module:
    """Return torchvision's own full-size model, frozen as with its pretrained backbone. `state` may be a ResNet's."""
    detection = torchvision.models.detection
    resnet = torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    resnet.load_state_dict(state, strict=False)
    options = {"num_classes": num_classes + 1, "min_size": image_size, "max_size": 2 * image_size}
    if name == "frcnn":
        return detection.FasterRCNN(detection.backbone_utils._resnet_fpn_extractor(resnet, 3), **options)
    extra_levels = torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256)
    return detection.FCOS(detection.backbone_utils._resnet_fpn_extractor(resnet, 3, [2, 3, 4], extra_levels), **options)


def transpose_samples(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*samples, strict=True))


def build_stock_step(name: str, flags: list[str], best: bool) -> Step:
    """The tutorial's loop in float32, or the best: bfloat16, channels-last, fused AdamW and pinned uint8 images."""
    _, config, splits, weights = prepare_run(name, flags)
    device = dg.choose_device(config.device)
    torch.manual_seed(0)
    detector = build_stock_detector(name, len(splits.classes), config.image_size, weights.state).to(device).train()
    if best:
        detector.to(memory_format=torch.channels_last)
    parameters = [p for p in detector.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=best or None)
    loader = torch.utils.data.DataLoader(
        StockDataset(splits, as_bytes=best),
        config.batch_size,
        sampler=torch.randint(len(splits.train), [10**5]).tolist(),
        num_workers=datasets.count_workers(config.workers),
        collate_fn=transpose_samples,
        pin_memory=best and device.type == "cuda",
        multiprocessing_context="fork" if sys.platform == "linux" and config.workers != 0 else None,
    )
    batches = iter(loader)

    def run_step() -> None:
        images, targets = next(batches)
        images = [dg.copy_to_device(image, device) for image in images]
        targets = [{key: dg.copy_to_device(value, device) for key, value in target.items()} for target in targets]
        with dg.set_precision(device, dg.choose_precision(config.precision, device) if best else torch.float32):
            losses = detector([image / 255 for image in images] if best else images, targets)
        dg.sum_losses(losses).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_steps(step: Step, seconds: float) -> dict[str, float]:
    """Return the seconds a step, as the median of three stretches, and the peak of reserved GPU memory."""
    step_count = max(1, round(seconds / 3 / measure_seconds(step)))
    stretches = [measure_seconds(lambda: [step() and None for _ in range(step_count)]) for _ in range(3)]
    memory = torch.cuda.max_memory_reserved() / 2**30 if torch.cuda.is_initialized() else 0
    return {"seconds": sorted(stretches)[1] / step_count, "memory": memory}


def warm_up(build_step: Callable[[], Step]) -> Step:
    torch.backends.cudnn.benchmark = True
    step = build_step()
    for _ in range(WARMUP_STEPS):
        step()
    if torch.cuda.is_initialized():  # cuDNN's trials take whatever memory is free
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return step


def serve_contender(build_step: Callable[[], Step], connection: Any) -> None:
    step = warm_up(build_step)
    connection.send("ready")
    connection.send(time_steps(step, connection.recv()))


def time_contenders(
    names: list[str], flags: dict[str, list[str]], compile: bool, seconds: float
) -> list[dict[str, str]]:
    """Compile in parallel, each contender in its own process. Then time one contender at a time."""
    context = multiprocessing.get_context("spawn")
    connections = {}
    for name, method in itertools.product(names if compile else [], ("dg", "baseline")):
        connections[name, f"{method}, compiled"], other_end = context.Pipe()
        build_step = partial(build_our_step, name, flags[name], method, True)
        context.Process(target=serve_contender, args=(build_step, other_end)).start()
        other_end.close()
    for connection in connections.values():
        connection.recv()
    results = {}
    for key, connection in connections.items():
        connection.send(seconds)
        results[key] = connection.recv()
    rows = []
    for name in names:
        config = prepare_run(name, flags[name])[1]
        for contender, build_step in list_eager_contenders(name, flags[name], config):
            results[name, contender] = time_steps(warm_up(build_step), seconds)
        stock = results.get((name, "stock, best"))
        for (detector, contender), result in results.items():
            if detector == name:
                baseline = results[name, contender.replace("dg", "baseline")]
                row = {"detector": name, "loop": contender, "images/s": f"{config.batch_size / result['seconds']:.1f}"}
                row["speed / best stock"] = f"{stock['seconds'] / result['seconds']:.2f}" if stock else "-"
                row["time / baseline"] = f"{result['seconds'] / baseline['seconds']:.3f}" if "dg" in contender else "-"
                rows.append(row | {"GPU GiB": f"{result['memory']:.1f}"})
    return rows


def list_eager_contenders(name: str, flags: list[str], config: dg.Config) -> Iterator[tuple[str, partial[Step]]]:
    for method in ("dg", "baseline"):
        yield method, partial(build_our_step, name, flags, method, False)
    if name != "yolov3" and config.size == "full":  # torchvision has only these networks
        yield "stock, best", partial(build_stock_step, name, flags, True)
        yield "stock, tutorial", partial(build_stock_step, name, flags, False)


def time_command(name: str, flags: list[str], directory: Path) -> dict[str, str]:
    """Run two epochs of the real command. The first decodes the training images, and the second finds them cached."""
    program = (
        f"import sys, time, dg_common, dg_{name}; step = dg_common.Trainer.step\n"
        "def timed_step(*args, **options):\n"
        "    values = step(*args, **options); dg_common.Trainer.step = step\n"
        "    print('first step', time.time(), sum(values.values())); return values\n"
        f"dg_common.Trainer.step = timed_step; dg_{name}.main()"
    )
    start = time.time()
    command = [sys.executable, "-c", program, *flags, "--epochs", "2", "--out", str(directory)]
    output = subprocess.run(command, cwd=Path(dg.__file__).parent, check=True, stdout=subprocess.PIPE, text=True).stdout
    first, second = (json.loads(line)["seconds"] for line in (directory / "log.jsonl").read_text().splitlines())
    return {
        "command": f"dg_{name}.py {flags[-1]}",
        "first step, s": f"{float(output.split('first step ')[1].split()[0]) - start:.1f}",
        "epoch 1 with validation, s": f"{first:.1f}",
        "epoch 2, s": f"{second:.1f}",
        "whole command, s": f"{time.time() - start:.1f}",
    }
