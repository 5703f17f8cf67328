"""--int8: quantises an exported model's convolutions with ONNX Runtime, and measures what that gains and costs."""

import logging
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import datasets
import dg_common as dg
import evaluate

from ..extras import import_extra
from .export import TRACED_SHAPES, trace_model
from .predictor import TilingPredictor

CALIBRATION_IMAGES = 32
MAX_SCORED_IMAGES = 200
TIMED_IMAGES = 20


def read_input(record: datasets.Record) -> dict[str, np.ndarray]:
    return {
        "image": np.ascontiguousarray(np.asarray(datasets.read_image(record.path)).transpose(2, 0, 1), np.float32) / 255
    }


def select_evenly(records: list[datasets.Record], count: int) -> list[datasets.Record]:
    return records[:: -(-len(records) // count)]


def quantise_model(model: Any, records: list[datasets.Record]) -> Any:
    """The output layers, which no other convolution follows, stay in float32: boxes and scores need the precision."""
    onnx = import_extra("onnx", "--int8")
    quantization = import_extra("onnxruntime.quantization", "--int8", "onnxruntime")
    upstream: set[str] = set()  # the values that some convolution depends on
    inner_layers = []
    for node in reversed(model.graph.node):
        is_upstream = not upstream.isdisjoint(node.output)
        if node.op_type in ("Conv", "Relu", "Add", "MaxPool") and is_upstream:
            inner_layers.append(node.name)
        if node.op_type == "Conv" or is_upstream:
            upstream.update(node.input)
    inputs = map(read_input, records)
    with tempfile.TemporaryDirectory() as directory:
        logging.disable(logging.WARNING)  # its advice to preprocess the model does not apply to dynamic shapes
        try:
            quantization.quantize_static(
                onnx.load_from_string(model.SerializeToString()),
                Path(directory, "int8.onnx"),
                SimpleNamespace(get_next=lambda: next(inputs, None)),
                op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
                nodes_to_quantize=inner_layers,
                per_channel=True,
                reduce_range=True,  # 8-bit weights saturate on processors without VNNI
                activation_type=quantization.QuantType.QUInt8,
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(Path(directory, "int8.onnx"))


def open_session(model: Any) -> Any:
    return import_extra("onnxruntime", "--int8").InferenceSession(model.SerializeToString())


def score_model(
    model: Any, predictor: TilingPredictor, records: list[datasets.Record], splits: datasets.Splits
) -> float:
    session = open_session(model)
    outputs = [session.run(None, read_input(record)) for record in records]
    detections = evaluate.concatenate_boxes([(labels - 1, boxes, scores) for boxes, labels, scores in outputs])
    detections = evaluate.relabel_boxes(detections, predictor.classes, splits.classes)
    matches = evaluate.Matches(evaluate.build_ground_truth(records, splits.classes), detections, [0.5])
    return evaluate.compute_mean_ap(evaluate.compute_average_precisions(matches, 0.5))


def time_model(model: Any, records: list[datasets.Record]) -> float:
    """Return the median of the seconds that an image takes."""
    session = open_session(model)
    seconds = []
    for inputs in map(read_input, records):
        start = time.perf_counter()
        session.run(None, inputs)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def quantise_and_measure(model: Any, predictor: TilingPredictor, splits: datasets.Splits) -> Any:
    """Calibrate on the training images, and print the speed and the mAP50 on the test or validation images."""
    calibration = select_evenly(splits.train or splits.records, CALIBRATION_IMAGES)
    records = select_evenly(splits.test or splits.val, MAX_SCORED_IMAGES)
    quantised = quantise_model(model, calibration)
    scoring_model = trace_model(predictor, TRACED_SHAPES[0], predictor.get_score_floor())
    scoring_models = [scoring_model, quantise_model(scoring_model, calibration)]
    exact_map, int8_map = (evaluate.format_percent(score_model(x, predictor, records, splits)) for x in scoring_models)
    exact_time, int8_time = (time_model(x, select_evenly(records, TIMED_IMAGES)) for x in (model, quantised))
    dg.log_message(f"int8, calibrated on {len(calibration)} images, against float32 in ONNX Runtime on this machine:")
    dg.log_message(
        f"{exact_time / int8_time:.2f} times the speed; mAP50 {int8_map} against {exact_map} on {len(records)} images."
    )
    return quantised
