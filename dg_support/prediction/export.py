"""--export: a detector as an ONNX file, from the image to the objects that prediction would report."""

import io
import json
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dg_common as dg

from ..extras import import_extra
from .predictor import TilingPredictor

OPSET = 18  # the first whose Resize can antialias
TRACED_SHAPES = [(150, 200), (224, 96)]


class Resize(torch.autograd.Function):
    """torch's bilinear interpolation, which its exporter cannot write with antialiasing."""

    @staticmethod
    def forward(_: object, batch: Tensor, shape: Tensor, antialias: bool) -> Tensor:
        return F.interpolate(batch, shape[2:].tolist(), mode="bilinear", antialias=antialias)

    @staticmethod
    def symbolic(graph: Any, batch: Any, shape: Any, antialias: bool) -> Any:
        absent = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
        options = {"mode_s": "linear", "antialias_i": int(antialias), "exclude_outside_i": int(antialias)}
        resized = graph.op("Resize", batch, absent, absent, shape, **options)
        return resized.setType(batch.type().with_sizes([1, 3, None, None]))


class Pipeline(nn.Module):
    """What the predictor does at one scale and without tiles, in operations that can be traced."""

    def __init__(self, predictor: TilingPredictor, score_floor: float | None) -> None:
        super().__init__()
        self.predictor = predictor
        self.network = predictor.network
        self.score_floor = score_floor

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        predictor, config = self.predictor, self.predictor.config
        sides = torch._shape_as_tensor(image)[1:]
        if config.scale:
            scaled = sides * round(config.scale[0] * 10**6) // 10**6
        else:  # in integers, which no runtime rounds differently
            limit = torch.maximum(sides.min() * config.max_aspect, sides.max())
            scaled = sides * (config.image_size * config.max_aspect) // limit
        scaled = scaled.clamp(min=1)
        batch = image[None]
        for size in (torch.stack([sides[0], scaled[1]]), scaled):  # as Pillow does: first x, then y, each in bytes
            batch = Resize.apply(batch, torch.cat([torch.tensor([1, 3]), size]), predictor.antialias)
            if predictor.antialias:
                batch = (batch * 255 + 0.5001).floor() / 255
        batch = self.network.transform.batch_images([batch[0]], self.network.transform.size_divisible)
        thresholds = predictor.build_thresholds()
        if self.score_floor is None:
            detections = predictor.select_objects(self.network.detect(batch, scaled[None], min(thresholds)), thresholds)
        else:
            detections = self.network.detect(batch, scaled[None], self.score_floor)
        factors = (sides.float() / scaled.float()).flip(0).repeat(2)
        return detections.boxes * factors, detections.labels, detections.scores


def trace_model(predictor: TilingPredictor, shape: tuple[int, int], score_floor: float | None = None) -> Any:
    """Return an ONNX model. With `score_floor`, it outputs all the detections that mAP needs."""
    traced = io.BytesIO()
    outputs = ["boxes", "labels", "scores"]
    no_dump = mock.patch.object(torch._C, "_jit_onnx_log")  # on a failure, the exporter would print the whole graph
    with warnings.catch_warnings(), no_dump, torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns of every check on a shape
        torch.onnx.export(
            Pipeline(predictor, score_floor).eval(),
            (torch.rand(3, *shape, generator=torch.Generator().manual_seed(0)),),
            traced,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=["image"],
            output_names=outputs,
            dynamic_axes={"image": {1: "height", 2: "width"}} | {name: {0: "objects"} for name in outputs},
        )
    return import_extra("onnx", "--export").load_from_string(traced.getvalue())


def build_onnx_model(predictor: TilingPredictor, path: Path) -> Any:
    """`predictor` must compute in float32 on the CPU."""
    import_extra("onnx", "--export")
    if path.suffix.lower() != ".onnx" or len(predictor.config.scale or []) > 1:
        raise dg.InputError(f"--export {path}: the name must end in .onnx, and the file takes at most one --scale")
    network = predictor.config.backbone or predictor.config.script
    try:
        model, other = (trace_model(predictor, shape) for shape in TRACED_SHAPES)
    except RuntimeError as error:
        raise dg.InputError(f"{network} cannot be exported ({str(error).splitlines()[0][:150]}); use load()") from error
    if model.graph.node != other.graph.node:  # the tracer has taken a size of the image for a constant
        raise dg.InputError(f"{network} cannot be exported for images of any size; use load(), or another --backbone")
    return model


def write_onnx_model(model: Any, predictor: TilingPredictor, path: Path) -> None:
    config = predictor.config
    metadata = {
        "classes": predictor.classes,
        "threshold": predictor.rule.threshold,
        "class_thresholds": predictor.rule.class_thresholds,
        "image_size": config.image_size,
        "scale": config.scale[0] if config.scale else None,
    }
    import_extra("onnx", "--export").helper.set_model_props(model, {key: json.dumps(x) for key, x in metadata.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    with dg.write_atomically(path) as file:
        file.write(model.SerializeToString())
    flag = f"--scale {config.scale[0]}" if config.scale else f"--image-size {config.image_size}"
    dg.log_message(f"{path}: takes image [3, height, width], RGB from 0 to 1; gives boxes, labels (from 1) and scores.")
    dg.log_message(f"It scales every image as {flag} does. For another camera, export with a --scale.")
