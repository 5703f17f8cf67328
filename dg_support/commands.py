"""Uses a checkpoint: load(), --predict, --export, or else scoring on --data."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import datasets
import dg_common as dg
import evaluate

from .backbones import select_body
from .data.classes import rename_checkpoint_classes
from .data.copies import drop_copies
from .data.splits import check_class_flag, filter_unseen, load_any_splits, recover_signatures
from .prediction.directory import predict_directory
from .prediction.export import build_onnx_model, write_onnx_model
from .prediction.predictor import TilingPredictor
from .prediction.quantisation import quantise_and_measure
from .reports.report import write_report

type BuildDetector = Callable[..., Any]  # a script's build_detector
SCORING_SETTINGS = ("checkpoint", "classes", "image_size", "scale", "threshold", "max_detections")


def inherit_checkpoint_settings(config: dg.Config, checkpoint: dg.Json) -> dg.Config:
    """Add the training's settings. On its own data, a checkpoint is tested as it was then, unless flags differ."""
    trained, given = checkpoint["settings"], set(config.given)
    dg.check_settings_agree(vars(config), trained, given.intersection(dg.NETWORK_SETTINGS))
    names = [*dg.NETWORK_SETTINGS, "weights", "image_size", "crop", "max_aspect", "classes"]
    uses_data = config.int8 or not given & {"predict", "export"}
    if uses_data and ("data" not in given or config.data == trained["data"]):
        names += ["data", "root", "unlabelled", "skip_empty"]
        if "image_size" not in given:
            names.append("zooms")
        if "target" not in given:
            names += ["sources", "target"]
        config = replace(config, given=config.given | {"image_size"}.intersection(checkpoint["given"]))
    return replace(config, **{name: trained[name] for name in names if name not in given})


def build_predictor(
    config: dg.Config, checkpoint: dg.Json, build_detector: BuildDetector, device: torch.device
) -> TilingPredictor:
    weights = dg.InitialWeights("the checkpoint", checkpoint["detector"])
    build_body = select_body(config, weights) if config.backbone else None
    with torch.random.fork_rng([]), torch.enable_grad():  # building must not consume the caller's random numbers
        detector = build_detector(len(checkpoint["classes"]), config.size, config.image_size, weights, build_body)
    return TilingPredictor(detector.to(device), checkpoint, config)


def load_predictor(
    path: str | Path,
    script: str,
    build_detector: BuildDetector,
    device: str = "auto",
    precision: str = "auto",
    threshold: float | None = None,
    scale: float | Sequence[float] | None = None,
    image_size: int | None = None,
) -> TilingPredictor:
    """The options are the flags of --predict."""
    scales = None if scale is None else np.ravel(scale).tolist()
    if not all(value > 0 for value in scales or []) or not 0 <= (threshold or 0) <= 1:
        raise ValueError(f"expected a scale above 0 and a threshold from 0 to 1, got {scale} and {threshold}")
    checkpoint = dg.read_checkpoint(path, script)
    config = dg.Config(
        script=script, precision=precision, threshold=threshold, scale=scales, given=frozenset(["predict"])
    )
    if image_size:
        config = replace(config, image_size=image_size, given=config.given | {"image_size"})
    config = inherit_checkpoint_settings(config, checkpoint)
    return build_predictor(config, checkpoint, build_detector, dg.choose_device(device))


def apply_checkpoint(config: dg.Config, build_detector: BuildDetector, device: torch.device) -> dg.Outcome:
    if dist.is_initialized():
        raise dg.InputError("--checkpoint runs in one process; start it without torchrun")
    if config.out:
        dg.check_directory_empty(Path(config.out))
    checkpoint = dg.read_checkpoint(config.checkpoint or "", config.script)
    config = inherit_checkpoint_settings(config, checkpoint)
    if config.export:
        if "classes" in config.given:
            raise dg.InputError("--export writes all of a checkpoint's classes, and takes no --classes")
        predictor = build_predictor(
            replace(config, precision="float32"), checkpoint, build_detector, torch.device("cpu")
        )
        model = build_onnx_model(predictor, Path(config.export))
        if config.int8:
            model = quantise_and_measure(model, predictor, load_any_splits(config))
        write_onnx_model(model, predictor, Path(config.export))
        if not config.predict:
            return dg.Outcome(Path(config.export).parent, {})
    predictor = build_predictor(config, checkpoint, build_detector, device)
    if config.predict:
        return dg.Outcome(predict_directory(predictor, Path(config.predict), config.out), {})
    return score_on_data(predictor)


def score_on_data(predictor: TilingPredictor) -> dg.Outcome:
    config, checkpoint = predictor.config, predictor.checkpoint
    splits = load_any_splits(config)
    if "classes" in config.given:
        check_class_flag(splits)
    splits = keep_unseen_images(splits, checkpoint, config.data)
    names = rename_checkpoint_classes(checkpoint, config.classes)
    indices = dg.match_class_names(splits.classes, list(dict.fromkeys(names)))
    unknown = [name for name, index in zip(splits.classes, indices, strict=True) if index is None]
    if unknown == splits.classes:
        raise dg.InputError(
            f"the checkpoint's classes {predictor.classes} share no name with the data's {splits.classes}"
        )
    if unknown:
        dg.log_message(f"Classes that the checkpoint lacks, which score 0: {', '.join(unknown)}")
    if trained := sorted({record.domain for record in splits.test} & {*checkpoint["domains"]}):
        dg.log_message(f"The checkpoint was trained on other images of these domains: {', '.join(trained)}")
    dg.log_message(splits.format_summary())
    predictor.classes = names

    description = {key: checkpoint[key] for key in datasets.describe_run(config, splits)}
    description["settings"] = checkpoint["settings"] | {name: getattr(config, name) for name in SCORING_SETTINGS}
    description["derived"] = [name for name in checkpoint["derived"] if name not in config.given]
    description["classes"] = splits.classes
    description["data"] = splits.compute_fingerprints() | {"train": checkpoint["data"]["train"]}
    with dg.create_output_directory(config.out, "evaluate", datasets.get_data_directory(config, splits)) as directory:
        dg.write_text(directory / "config.json", json.dumps(description, indent=1))
        results = evaluate.score_checkpoint(predictor, splits)
        write_report(directory, checkpoint, splits, results, [], {})
        return evaluate.write_results(directory, results, splits)


def keep_unseen_images(splits: datasets.Splits, checkpoint: dg.Json, data: str) -> datasets.Splits:
    """Make the images that the checkpoint never saw the test split; without any, score those it was validated on."""
    if splits.test and splits.compute_fingerprints() == checkpoint["data"]:  # the run's own test split
        return replace(splits, train=[], val=[])
    candidates = splits.test or splits.records
    checkpoint = recover_signatures(checkpoint, splits, data)
    unseen = filter_unseen(candidates, checkpoint, data)
    validated = []
    if not unseen and checkpoint["has_own_signatures"]:  # the stored sets alternate between training and validation
        validated = drop_copies(candidates, checkpoint["seen"][::2], checkpoint["seen_paths"][::2])
    if not unseen and not validated:
        raise dg.InputError(
            f"{splits.root}: the checkpoint was trained on all {len(candidates)} images, so none can test it"
        )
    if seen := set(candidates).difference(unseen, validated):
        splits.warnings["images left out, as the checkpoint saw them"] = sorted(str(record.path) for record in seen)
    return replace(splits, train=[], val=validated, test=unseen)
