"""DG-YOLOv3 (Fig. 5): a complete YOLOv3, trained to work in domains that it has not seen.

python dg_yolov3.py                               # a generated demo, minutes on a CPU
python dg_yolov3.py --data gwhd                   # Table 3; downloads the data
python dg_yolov3.py --data DIR --target NAME      # your own images, one subdirectory per domain
python dg_yolov3.py --checkpoint RUN --predict IMAGES
"""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection import FCOS_ResNet50_FPN_Weights
from torchvision.models.detection.transform import GeneralizedRCNNTransform

import dg_common as dg

REVERSAL = 0.1
GWHD_ALPHAS = (0.5, 0.5, 0.5, 0.055, 0.0001)
DRIVING_ALPHAS = (0.5, 0.5, 0.8, 0.05, 0.0001)
# A run takes the row "any", then the row of its size, then the row of its size and data set. The rows of the paper's
# sets are from section 5, except for the epochs and the driving rate (see docs/method.md). Sizes and steps that no row
# gives are derived from the data.
PRESETS: dict[str, dg.Json] = {
    "any": dict(optimizer="adamw", weight_decay=5e-4, batch_size=8, reversal=REVERSAL, max_aspect=1),
    "full": dict(weights="coco", lr=1e-3, epochs=50),
    "full gwhd": dict(image_size=640, crop=0, epoch_steps=0, alphas=GWHD_ALPHAS),
    "full driving": dict(image_size=640, crop=0, epoch_steps=0, optimizer="sgd", lr=1e-2, alphas=DRIVING_ALPHAS),
    "full urpc": dict(image_size=640, crop=0, epoch_steps=0),
    "small": dict(weights="none", lr=3e-3, epochs=1),
    "small gwhd": dict(image_size=384, crop=128, epoch_steps=2500, alphas=GWHD_ALPHAS),
    "full demo": dict(weights="none"),
    "small demo": dict(image_size=96, crop=0, epochs=4, epoch_steps=150),
}

ANCHORS = [[(116, 90), (156, 198), (373, 326)], [(30, 61), (62, 45), (59, 119)], [(10, 13), (16, 30), (33, 23)]]
STRIDES = [32, 16, 8]
PUBLISHED_FILES = {  # each file's URL, size and, where it is known, SHA-256
    "coco": (
        "https://data.pjreddie.com/files/yolov3.weights",
        248_007_048,
        "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297",
    ),
    "imagenet": ("https://data.pjreddie.com/files/darknet53.conv.74", 162_482_580, None),
}
COCO_CLASSES = [name for name in FCOS_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"]
CLASS_LAYERS = {f"scales.{index}.output.": (3, 5) for index in range(3)}  # see dg.load_detector_state


def build_convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(build_convolution(width, width // 2, 1), build_convolution(width // 2, width, 3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class Darknet(nn.Module):
    """Darknet-53, given a width of 32 and depths of 1, 2, 8, 8, 4. Returns the maps at strides 8, 16 and 32."""

    def __init__(self, width: int, depths: list[int]) -> None:
        super().__init__()
        self.channels = [8 * width, 16 * width, 32 * width]
        self.stem = build_convolution(3, width, 3)
        self.stages = nn.ModuleList()
        for depth in depths:
            blocks = [Residual(2 * width) for _ in range(depth)]
            self.stages.append(nn.Sequential(build_convolution(width, 2 * width, 3, stride=2), *blocks))
            width *= 2

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x = self.stem(x)
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return {"0": maps[-3], "1": maps[-2], "2": maps[-1]}


class Scale(nn.Module):
    """The layers of one scale, in the order of a Darknet file. All but the first also take the coarser one's neck."""

    def __init__(self, inputs: int, width: int, num_classes: int, is_first: bool) -> None:
        super().__init__()
        self.lateral = None if is_first else build_convolution(2 * width, width, 1)
        layers = [build_convolution(inputs if is_first else inputs + width, width, 1)]
        for _ in range(2):
            layers += [build_convolution(width, 2 * width, 3), build_convolution(2 * width, width, 1)]
        self.neck = nn.Sequential(*layers)
        self.head = build_convolution(width, 2 * width, 3)
        self.output = nn.Conv2d(2 * width, 3 * (5 + num_classes), 1)  # per anchor: x, y, w, h, objectness, classes
        self.output.state_dict()["bias"].view(3, -1)[:, 4] = math.log(0.01)  # objects are rare

    def forward(self, x: Tensor, coarser: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the neck's map [B, width, H, W] and the predictions [B, H, W, 3, 5 + K]."""
        if self.lateral is not None:
            upsampled = F.interpolate(self.lateral(coarser), scale_factor=2.0)
            x = torch.cat([upsampled.to(x.dtype), x], dim=1)
        neck = self.neck(x)
        output = self.output(self.head(neck)).permute(0, 2, 3, 1)
        return neck, output.reshape(*output.shape[:3], 3, -1).float()


class YOLOv3(nn.Module):
    """The plain detector. Called on a list of images, it returns boxes, labels and scores as torchvision's do."""

    score_floor = 0.01
    anchors: Tensor

    def __init__(self, backbone: nn.Module, num_classes: int, width: int, image_size: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.width = width
        # It fits each image into a square and pads it with 0. `run_network` adds the mean back, so the padding is grey.
        self.transform = GeneralizedRCNNTransform(image_size, image_size, image_mean=[0.5] * 3, image_std=[1.0] * 3)
        self.backbone = backbone
        self.map_widths = cast(list[int], backbone.channels)  # finest first
        self.scales = nn.ModuleList(
            Scale(inputs, width * stride // 2, num_classes, is_first=stride == 32)
            for inputs, stride in zip(reversed(self.map_widths), STRIDES, strict=True)
        )
        self.register_buffer("anchors", torch.tensor(ANCHORS, dtype=torch.float32), persistent=False)

    def run_network(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the top of the backbone, and each scale's neck and predictions."""
        maps = list(self.backbone(dg.normalise_images(images, sizes, self.transform) + 0.5).values())[::-1]
        necks: list[Tensor] = []
        outputs = []
        for scale, x in zip(self.scales, maps, strict=True):  # coarsest first
            neck, output = scale(x, necks[-1] if necks else None)
            necks.append(neck)
            outputs.append(output)
        return maps[0], necks, outputs

    def detect(self, images: Tensor, sizes: Tensor, score_floor: float) -> dg.Detections:
        boxes, scores = [], []
        for index, (output, stride) in enumerate(zip(self.run_network(images, sizes)[2], STRIDES, strict=True)):
            rows = torch.arange(output.shape[1], device=output.device)
            columns = torch.arange(output.shape[2], device=output.device)
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            cells = torch.stack([x, y], dim=-1)[:, :, None]  # [H, W, 1, 2]
            boxes.append(decode_boxes(output, cells, self.anchors[index], stride).flatten(1, 3))
            scale_scores = output[..., 4:5].sigmoid()
            if self.num_classes > 1:  # a single class's logit is never trained, so it must not scale the score
                scale_scores = scale_scores * output[..., 5:].sigmoid()
            scores.append(scale_scores.flatten(1, 3))
        return dg.select_detections(
            torch.cat(boxes, dim=1)[:, :, None], torch.cat(scores, dim=1), sizes, score_floor, 0.45
        )

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        return dg.detect_in_list(self, images)


def decode_boxes(output: Tensor, cells: Tensor, anchors: Tensor, stride: int) -> Tensor:
    """Convert predictions [..., 5 + K] at cells (x, y) to x1 y1 x2 y2 in the pixels of the batch."""
    centres = (cells + output[..., :2].sigmoid()) * stride
    sizes = anchors * output[..., 2:4].clamp(-8, 8).exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def compute_complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the CIoU of boxes [..., 4]. torchvision's selects by a mask, which waits for the device."""

    def compute_area(size: Tensor) -> Tensor:  # not prod, whose backward pass waits too
        return size[..., 0] * size[..., 1]

    (low_a, high_a), (low_b, high_b) = a.split(2, dim=-1), b.split(2, dim=-1)
    size_a, size_b = high_a - low_a, high_b - low_b
    intersection = compute_area((high_a.minimum(high_b) - low_a.maximum(low_b)).clamp(min=0))
    iou = intersection / (compute_area(size_a) + compute_area(size_b) - intersection)
    diagonal = (high_a.maximum(high_b) - low_a.minimum(low_b)).square().sum(-1)
    distance = ((low_a + high_a - low_b - high_b) / 2).square().sum(-1)
    angle = torch.atan2(*size_a.unbind(-1)) - torch.atan2(*size_b.unbind(-1))
    aspect = (2 / math.pi * angle).square()
    weight = (aspect / (1 - iou + aspect + 1e-7)).detach()
    return iou - distance / diagonal - weight * aspect


def assign_anchors(targets: dg.PaddedTargets, anchors: Tensor) -> Tensor:
    """Return a mask [B, M, scales, 3] of the anchors within a factor of 4 of a box's sides, or else its nearest."""
    ratios = (targets.boxes[..., 2:] - targets.boxes[..., :2])[:, :, None, None] / anchors
    factors = ratios.maximum(1 / ratios).amax(-1)
    fits = (factors < 4) | (factors == factors.amin((2, 3), keepdim=True))
    return fits & (targets.labels > 0)[..., None, None]


def compute_scale_losses(
    output: Tensor, anchors: Tensor, stride: int, targets: dg.PaddedTargets, fits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one scale's summed box, objectness and class loss and its match count [4], and its labels [B, H * W].

    A box is learnt in the cell that holds its centre, by the anchors that `fits` [B, M, 3] marks.
    """
    _, rows, columns, _, channels = output.shape
    fits = fits.float()
    x, y = ((targets.boxes[..., :2] + targets.boxes[..., 2:]) / 2 / stride).long().unbind(-1)
    x, y = x.clamp(0, columns - 1), y.clamp(0, rows - 1)
    cell_indices = y * columns + x  # [B, M]
    output = output.flatten(1, 2)  # [B, H * W, 3, 5 + K]
    matched = dg.gather_rows(output.flatten(2), cell_indices).unflatten(2, (3, channels))

    predicted = decode_boxes(matched, torch.stack([x, y], dim=-1)[:, :, None], anchors, stride)
    box_loss = 1 - compute_complete_iou(predicted, targets.boxes[:, :, None])
    is_object = torch.zeros_like(output[..., 4]).scatter_reduce(
        1, cell_indices[..., None].expand_as(fits), fits, "amax"
    )
    object_loss = F.binary_cross_entropy_with_logits(output[..., 4], is_object, reduction="sum")
    one_hot = targets.labels[..., None, None] == torch.arange(1, channels - 4, device=output.device)
    one_hot = one_hot.expand(-1, -1, 3, -1).float()
    class_loss = F.binary_cross_entropy_with_logits(matched[..., 5:], one_hot, reduction="none").mean(-1)
    sums = torch.stack([(box_loss * fits).sum(), object_loss, (class_loss * fits).sum(), fits.sum()])
    labels = torch.zeros_like(is_object[..., 0]).scatter_reduce(1, cell_indices, targets.labels * fits.amax(-1), "amax")
    return sums, labels.long()


def list_darknet_tensors(network: nn.Module) -> list[Tensor]:
    """Return the tensors in the order of a Darknet file: each convolution's norm or bias, then its weight."""
    layers = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    tensors: list[Any] = []
    for layer in layers:
        if isinstance(layer, nn.BatchNorm2d):
            tensors[-1:-1] = [layer.bias, layer.weight, layer.running_mean, layer.running_var]
        else:
            tensors += [layer.weight] if layer.bias is None else [layer.bias, layer.weight]
    return tensors


def read_darknet_file(path: Path, size: str) -> dg.State:
    """Return the state dict in a Darknet file of the backbone, or of the whole network for any number of classes."""
    content = path.read_bytes()
    version = 10 * int.from_bytes(content[:4], "little") + int.from_bytes(content[4:8], "little")
    content = content[20 if version >= 2 else 16 :]  # after the header

    def count_bytes(network: nn.Module) -> int:
        return 4 * sum(tensor.numel() for tensor in list_darknet_tensors(network))

    one_class = build_detector(1, size, weights="none")
    network = one_class.backbone
    if len(content) > count_bytes(network):
        bytes_per_class = count_bytes(build_detector(2, size, weights="none")) - count_bytes(one_class)
        extra_classes = max(0, len(content) - count_bytes(one_class)) // bytes_per_class
        network = build_detector(1 + extra_classes, size, weights="none")
    if len(content) != count_bytes(network):
        raise dg.InputError(
            f"{path}: its {path.stat().st_size:,} bytes are not the Darknet weights of this network and --size, "
            "nor of its backbone. If it is a truncated download or a web page, delete it and download it again"
        )
    values = torch.from_numpy(np.frombuffer(content, "<f4").copy())
    if not values.isfinite().all():
        raise dg.InputError(f"{path}: some of the weights are not finite")
    nn.utils.vector_to_parameters(values, list_darknet_tensors(network))
    return network.state_dict()


def download_darknet_file(url: str, expected_size: int, expected_sha256: str | None) -> Path:
    """Return the file's path in torch's cache. A file of another size or SHA-256 is never kept."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rsplit("/", 1)[1])

    def find_mismatch() -> str | None:
        if path.stat().st_size != expected_size:
            return f"expected {expected_size} bytes, received {path.stat().st_size}"
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        return None if expected_sha256 in (None, sha256) else f"expected the SHA-256 {expected_sha256}, got {sha256}"

    if path.exists() and not find_mismatch():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with dg.name_errors(f"cannot download {url}; save it as {path}, or give other --weights"):
        torch.hub.download_url_to_file(url, str(path))
        if mismatch := find_mismatch():
            path.unlink()
            raise OSError(mismatch)
    return path


def read_weights(source: str, size: str) -> dg.InitialWeights:
    """`source` is imagenet, coco, none, a Darknet file, or a file with a state dict."""
    if source == "none":
        return dg.InitialWeights(source, {})
    if source.endswith((".weights", ".conv.74")):
        return dg.InitialWeights(source, read_darknet_file(Path(source).expanduser(), size))
    if source not in PUBLISHED_FILES:
        return dg.read_weights_file(source)
    if size != "full":
        raise dg.InputError(f"{source} weights exist only for --size full")
    state = read_darknet_file(download_darknet_file(*PUBLISHED_FILES[source]), size)
    return dg.InitialWeights(source, state, COCO_CLASSES if source == "coco" else [])


def build_detector(
    num_classes: int,
    size: str = "full",
    image_size: int = 640,
    weights: str | dg.State | dg.InitialWeights = "coco",
    build_body: dg.BuildBody | None = None,
) -> YOLOv3:
    """Return YOLOv3 for labels 1..num_classes. `weights` is imagenet, coco, none, a file or a state dict."""
    dg.check_choice("size", size, ["full", "small"])
    if not isinstance(weights, dg.InitialWeights):
        weights = read_weights(weights, size) if isinstance(weights, str) else dg.InitialWeights("weights", weights)
    width, depths = (32, [1, 2, 8, 8, 4]) if size == "full" else (8, [1, 1, 2, 2, 1])
    backbone = build_body([8, 16, 32], False) if build_body else Darknet(width, depths)
    detector = YOLOv3(backbone, num_classes, width, image_size)
    if "stem.0.weight" in weights.state:
        dg.load_state(backbone, weights.state, weights.source)
    elif weights.state:
        dg.load_detector_state(detector, weights, CLASS_LAYERS)
    return detector


class DGYOLOv3(dg.Model):
    """YOLOv3 with the DG heads. s sees the top of the backbone; an instance is a cell of one of the three necks."""

    def __init__(
        self,
        detector: YOLOv3,
        num_domains: int,
        alphas: dg.Alphas = dg.ALPHAS,
        method: str = "dg",
        reversal: float = REVERSAL,
        as_written: bool = False,
    ) -> None:
        super().__init__(detector, alphas, method, reversal, as_written)
        self.num_classes = detector.num_classes
        map_width = detector.map_widths[-1]
        width = 4 * detector.width  # of the finest neck

        def build_head(inputs: int, hidden: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

        def build_classifiers() -> nn.ModuleList:
            return nn.ModuleList(build_head(width, width // 2, self.num_classes + 1) for _ in range(num_domains))

        self.image_discriminator = build_head(map_width, 2 * width, num_domains)  # s
        self.instance_discriminator = build_head(width, 2 * width, num_domains)  # t
        self.erc_classifiers = build_classifiers()  # gamma_D
        self.cel_classifiers = build_classifiers()  # gamma'_D

    def extract(self, images: dg.Images, targets: dg.Targets) -> dg.Features:
        detector = self.detector
        images, targets = dg.pad_batch(images, targets, detector.transform, self.num_classes)
        top_stage, necks, outputs = detector.run_network(images, targets.sizes)

        fits = assign_anchors(targets, detector.anchors)
        sums, instances, cell_labels = [], [], []
        for index, (neck, output, stride) in enumerate(zip(necks, outputs, STRIDES, strict=True)):
            scale_sums, labels = compute_scale_losses(
                output, detector.anchors[index], stride, targets, fits[:, :, index]
            )
            sums.append(scale_sums)
            grid = dg.build_grid(images, neck)
            is_inside = dg.is_inside_image(grid.y, grid.x, targets.sizes)
            cell_labels.append(torch.where(is_inside.flatten(1), labels, dg.IGNORED))
            # The DG heads serve all scales, so the channels of the wider necks are averaged in groups of 2 and 4.
            cells = neck.flatten(2).mT  # [B, H * W, channels]
            instances.append(cells.unflatten(-1, (stride // 8, -1)).mean(-2))

        # Three times the mean over all scales: in a sum of three means, the few coarse cells would outweigh the rest.
        box, objectness, classes, match_count = torch.stack(sums).sum(0)
        match_count = match_count.clamp(min=1)
        class_weight = 0.5 if self.num_classes > 1 else 0.0
        labels = torch.cat(cell_labels, dim=1)
        return dg.Features(
            losses={
                "box": 0.05 * 3 * box / match_count,
                "objectness": objectness / labels.numel(),  # a cell has three anchors
                "class": class_weight * 3 * classes / match_count,
            },
            image_map=top_stage,
            extents=dg.extents(targets.sizes, images),
            instances=torch.cat(instances, dim=1).flatten(0, 1),
            labels=labels.flatten(),
            counts=[labels.shape[1]] * len(images),
        )


def load(path: str | Path, *args: Any, **options: Any) -> Any:
    """Return a trained detector, to call on paths, PIL images, arrays or tensors. See docs/prediction.md."""
    return dg.import_support("commands", "load()").load_predictor(path, "dg_yolov3", build_detector, *args, **options)


def main(argv: Sequence[object] | None = None, model_class: type[DGYOLOv3] = DGYOLOv3, **options: Any) -> dg.Outcome:
    """Train, validate and test. Each of `options` becomes a flag, whose value goes to `model_class`."""
    # Imported here, so that the model above also works in a project that has only this file and dg_common.py.
    import datasets
    import evaluate

    with dg.exit_on_error():
        model_name = "" if model_class is DGYOLOv3 else model_class.__name__
        config = dg.parse_config(argv, "dg_yolov3", PRESETS, __doc__, model_name, options)
        device = dg.open_device(config)
        if config.checkpoint:
            return dg.import_support("commands", "--checkpoint").apply_checkpoint(config, build_detector, device)
        if outcome := evaluate.print_finished_run(config):
            return outcome

        weights = dg.read_run_weights(config) or read_weights(config.weights, config.size)
        if extension := config.find_extension():
            support = dg.import_support("training", extension)
            config, splits, weights = support.plan_training(config, weights)
            predictor_class = support.TilingPredictor
        else:
            splits = datasets.load_splits(config.data, config.root, config.sources, config.target)
            config, splits = datasets.check_training_data(config, splits)
            predictor_class = evaluate.Predictor

        torch.manual_seed(config.seed)
        build_body = (
            dg.import_support("backbones", "--backbone").select_body(config, weights) if config.backbone else None
        )
        weights = weights.match_classes(splits.classes)
        detector = build_detector(len(splits.classes), config.size, config.image_size, weights, build_body)
        model = model_class(detector, len(splits.domains), **config.get_model_arguments()).to(device)
        trainer = dg.build_trainer(model, config, len(splits.train))

        dataset = datasets.TrainingDataset(splits, config, pin_memory=device.type == "cuda")
        sampler = dg.DomainSampler(
            dataset.domains, config.batch_size, 0, config.seed, trainer.alternates, with_seeds=True
        )
        loader = datasets.ThreadedDataLoader(dataset, sampler, config.workers)
        metadata = evaluate.describe_checkpoint(config, splits, weights.checkpoint)

        with datasets.open_run_directory(config, splits) as output_directory:
            with dg.Checkpointer(output_directory, trainer, config, metadata, weights) as checkpointer:
                for _ in checkpointer.iterate_epochs(sampler):  # until the schedule ends or early stopping
                    batches = iter(loader)
                    for batch in batches:
                        losses = trainer.step(batch, inner_batches=batches)
                        checkpointer.finish_step(losses)
                    predictor = predictor_class(trainer.trained_detector(), checkpointer.build_checkpoint(), config)
                    checkpointer.finish_epoch(evaluate.validate_checkpoint(predictor, splits))

            results = evaluate.score_checkpoint(predictor_class(detector, checkpointer.best, config), splits)
            if dg.has_support():
                dg.import_support("training", "the report").finish_run(checkpointer, splits, results)
            return evaluate.write_results(output_directory, results, splits)


def run_command() -> None:
    """The installed command. It returns None, because its result becomes the exit status."""
    main()


if __name__ == "__main__":
    main()
