"""DG-FCOS (Fig. 5): torchvision's FCOS, trained to work in domains that it has not seen.

python dg_fcos.py                               # a generated demo, minutes on a CPU
python dg_fcos.py --data gwhd                   # Table 3; downloads the data
python dg_fcos.py --data DIR --target NAME      # your own images, one subdirectory per domain
python dg_fcos.py --checkpoint RUN --predict IMAGES
"""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import ResNet18_Weights, ResNet50_Weights, get_model
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection import FCOS, FCOS_ResNet50_FPN_Weights
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import FeaturePyramidNetwork, Permute, sigmoid_focal_loss
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

import dg_common as dg

# A run takes the row "any", then the row of its size, then the row of its size and data set. The rows of the paper's
# sets are from section 5, except for the epochs. Sizes and steps that no row gives are derived from the data.
PRESETS: dict[str, dg.Json] = {
    "any": dict(weights="imagenet", optimizer="adamw", weight_decay=1e-4),
    "full": dict(weights="coco", lr=1e-4, batch_size=8, epochs=50),
    "full gwhd": dict(weights="imagenet", image_size=1024, crop=0, epoch_steps=0),
    "full driving": dict(weights="imagenet", image_size=600, crop=0, epoch_steps=0, optimizer="sgd", lr=1e-2),
    "full urpc": dict(weights="imagenet", image_size=640, crop=0, epoch_steps=0),
    "small": dict(lr=7e-4, batch_size=4, epochs=1),
    "small gwhd": dict(image_size=512, crop=128, epoch_steps=2500),
    "full demo": dict(weights="none"),
    "small demo": dict(weights="none", image_size=96, crop=0, lr=1e-3, batch_size=8, epochs=3, epoch_steps=100),
}
PUBLISHED_WEIGHTS = {
    ("imagenet", "full"): ResNet50_Weights.IMAGENET1K_V1,
    ("imagenet", "small"): ResNet18_Weights.IMAGENET1K_V1,
    ("coco", "full"): FCOS_ResNet50_FPN_Weights.COCO_V1,
}
FINEST_STRIDE = 8
CLASS_LAYERS = {"head.classification_head.cls_logits.": (1, 1)}  # see dg.load_detector_state


def read_weights(source: str, size: str) -> dg.InitialWeights:
    """`source` is imagenet, coco, none or a file."""
    if source == "none":
        return dg.InitialWeights(source, {})
    if source not in ("imagenet", "coco"):
        return dg.read_weights_file(source)
    if (source, size) not in PUBLISHED_WEIGHTS:
        raise dg.InputError("COCO weights exist only for --size full")
    weights = PUBLISHED_WEIGHTS[source, size]
    with dg.name_errors(f"--weights {source}: cannot download {weights.url}; save it and give the file"):
        state = dg.drop_batch_counts(weights.get_state_dict(check_hash=True))
    return dg.InitialWeights(source, state, weights.meta["categories"][1:] if source == "coco" else [])


def build_resnet(name: str, strides: list[int], weights: dg.InitialWeights) -> nn.Module:
    """Return a ResNet that outputs its maps at `strides`. `weights` are a ResNet's, a whole detector's, or empty."""
    # As in torchvision, a pretrained one freezes its norms, stem and first stage.
    pretrained = bool(weights.state) and "backbone.body.bn1.num_batches_tracked" not in weights.state
    network = get_model(name, norm_layer=dg.FrozenNorm if pretrained else nn.BatchNorm2d)
    network.conv1.requires_grad_(not pretrained)
    network.layer1.requires_grad_(not pretrained)
    if "conv1.weight" in weights.state:
        unused_classifier = network.fc.state_dict(prefix="fc.")
        dg.load_state(network, dg.drop_batch_counts(weights.state) | unused_classifier, weights.source)
    stages = {4: "layer1", 8: "layer2", 16: "layer3", 32: "layer4"}
    body = IntermediateLayerGetter(network, {stages[stride]: str(level) for level, stride in enumerate(strides)})
    body.channels = [network.inplanes * stride // 32 for stride in strides]
    return body


class GroupNorm(nn.GroupNorm):
    """CUDA's autocast would run it in float32, which raises the memory of a training step by half."""

    def forward(self, x: Tensor) -> Tensor:
        with dg.set_precision(x.device, torch.float32):
            return F.group_norm(x, self.num_groups, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class BatchedFCOS(FCOS):
    """torchvision's FCOS, with methods for a padded batch."""

    score_floor = 0.2

    def run_network(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
        """Return the backbone's top stage, the feature pyramid, and the head's float32 outputs [B, L, ...]."""
        stages = self.backbone.body(dg.normalise_images(images, sizes, self.transform))
        pyramid = list(self.backbone.fpn(stages).values())
        outputs = {name: output.float() for name, output in self.head(pyramid).items()}
        return list(stages.values())[-1], pyramid, outputs

    def detect(self, images: Tensor, sizes: Tensor, score_floor: float) -> dg.Detections:
        _, pyramid, outputs = self.run_network(images, sizes)
        points, strides = build_locations(build_grids(images, pyramid))
        distances = outputs["bbox_regression"] * strides
        boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=-1)
        scores = (outputs["cls_logits"][..., 1:].sigmoid() * outputs["bbox_ctrness"].sigmoid()).sqrt()
        return dg.select_detections(boxes[:, :, None], scores, sizes, score_floor, self.nms_thresh)


def build_detector(
    num_classes: int,
    size: str = "full",
    image_size: int = 1024,
    weights: str | dg.State | dg.InitialWeights = "imagenet",
    build_body: dg.BuildBody | None = None,
) -> BatchedFCOS:
    """Return FCOS for labels 1..num_classes. `weights` is imagenet, coco, none, a file or a state dict."""
    dg.check_choice("size", size, ["full", "small"])
    if not isinstance(weights, dg.InitialWeights):
        weights = read_weights(weights, size) if isinstance(weights, str) else dg.InitialWeights("weights", weights)
    if size == "full":
        name, width, depth = "resnet50", 256, 4
        stages, strides = [8, 16, 32], [8, 16, 32, 64, 128]
    else:
        name, width, depth = "resnet18", 64, 2
        stages, strides = [8, 16], [8, 16, 32]
    extra_levels = LastLevelP6P7(width, width) if size == "full" else LastLevelMaxPool()
    body: Any = build_body(stages, True) if build_body else build_resnet(name, stages, weights)
    backbone: Any = nn.Sequential(OrderedDict(body=body, fpn=FeaturePyramidNetwork(body.channels, width, extra_levels)))
    backbone.out_channels = width
    head = FCOSHead(width, 1, num_classes + 1, depth)
    nn.init.constant_(head.regression_head.bbox_reg.bias, 2)  # from 0, the ReLU on the distances can stay inactive
    # GroupNorm pools over the image, so on an empty background it amplifies noise into objects. The small head
    # normalises each location by itself, unless the weights were trained with GroupNorm.
    has_group_norm = size == "full" or "head.classification_head.conv.1.weight" in weights.state
    for tower in (head.classification_head.conv, head.regression_head.conv):
        for index in range(1, len(tower), 3):
            local_norm = nn.Sequential(Permute([0, 2, 3, 1]), nn.LayerNorm(width), Permute([0, 3, 1, 2]))
            tower[index] = GroupNorm(32 if size == "full" else 4, width) if has_group_norm else local_norm
    detector = BatchedFCOS(
        backbone,
        num_classes + 1,
        min_size=image_size,
        max_size=2 * image_size,
        anchor_generator=AnchorGenerator([(stride,) for stride in strides], [(1.0,)] * len(strides)),
        head=head,
        topk_candidates=dg.MAX_CANDIDATES,  # torchvision's two limits would cap the recall of crowded images
        detections_per_img=sys.maxsize,
    )
    if weights.state and "conv1.weight" not in weights.state:
        dg.load_detector_state(detector, weights, CLASS_LAYERS)
    head.classification_head.cls_logits.bias.data[0] = -100  # to FCOS, label 0 is a class: never predict it
    return detector


def build_grids(images: Tensor, pyramid: list[Tensor]) -> list[dg.Grid]:
    return [dg.build_grid(images, level) for level in pyramid]


def build_locations(grids: list[dg.Grid]) -> tuple[Tensor, Tensor]:
    """Return the pixel (x, y) [L, 2] and the stride [L, 1] of every location of the pyramid."""
    points = [torch.stack(torch.meshgrid(grid.y, grid.x, indexing="ij")[::-1], dim=-1).flatten(0, 1) for grid in grids]
    strides = [
        torch.full_like(level_points[:, :1], FINEST_STRIDE * 2**level) for level, level_points in enumerate(points)
    ]
    return torch.cat(points), torch.cat(strides)


def assign_targets(targets: dg.PaddedTargets, grids: list[dg.Grid]) -> Tensor:
    """Return each location's box [B, L] as an index, with M for background.

    The rule is torchvision's, evaluated only on the 5x5 locations around each centre, with two additions so that every
    box is learnt. A box that can fall between two locations takes the nearest row or column of the finest level. A box
    that still has no location, because smaller ones won them, takes the finest level's nearest.
    """
    batch_size, background = targets.labels.shape
    device = targets.boxes.device
    x1, y1, x2, y2 = targets.boxes.unbind(-1)
    order = ((x2 - x1) * (y2 - y1)).argsort(dim=1, stable=True)  # the smallest box wins a location
    x1, y1, x2, y2 = (edge.gather(1, order)[..., None] for edge in (x1, y1, x2, y2))  # [B, M, 1]
    ranks = torch.arange(background, device=device).float()[:, None]  # MPS has no integer minimum in scatter_reduce
    window = torch.arange(-2, 3, device=device)
    is_box = x2 > x1  # not padding
    is_thin = (torch.minimum(x2 - x1, y2 - y1) <= FINEST_STRIDE)[..., None]

    def find_candidates(low: Tensor, high: Tensor, spacing: int, count: int, stride: int) -> tuple[Tensor, ...]:
        """Along one axis: five cells [B, M, 5], whether each is central and inside, and its larger edge distance."""
        centres = (low + high) / 2
        cells = ((centres / spacing).round().long() + window).clamp(0, count - 1)
        points = cells * spacing
        is_inside = torch.where(high - low <= FINEST_STRIDE, is_box & (window == 0), (points > low) & (points < high))
        fits = is_inside & ((points - centres).abs() < 1.5 * stride)
        return cells, fits, torch.maximum(points - low, high - points)

    def find_winners(rows: Tensor, columns: Tensor, fits: Tensor, grid: dg.Grid) -> Tensor:
        cells = rows[..., :, None] * len(grid.x) + columns[..., None, :]
        claims = torch.where(fits.flatten(2), ranks, background)
        winners = ranks.new_full((batch_size, len(grid.y) * len(grid.x)), background)
        return winners.scatter_reduce(1, cells.flatten(1), claims.flatten(1), "amin").long()

    winners = []
    for level, grid in enumerate(grids):
        stride = FINEST_STRIDE * 2**level
        columns, fits_x, distances_x = find_candidates(x1, x2, grid.x_spacing, len(grid.x), stride)
        rows, fits_y, distances_y = find_candidates(y1, y2, grid.y_spacing, len(grid.y), stride)
        fits = fits_y[..., :, None] & fits_x[..., None, :]  # [B, M, 5, 5]
        distances = torch.maximum(distances_y[..., :, None], distances_x[..., None, :])
        if level > 0:  # the level must suit the box's size
            fits &= (distances > 4 * stride) & ~is_thin
        if level < len(grids) - 1:
            fits &= (distances < 8 * stride) | is_thin
        winners.append(find_winners(rows, columns, fits, grid))
    regular = torch.cat(winners, dim=1)

    has_location = ranks.new_zeros(batch_size, background + 1).scatter(1, regular, 1.0)[:, :-1, None] > 0
    last_row, last_column = ((targets.sizes - 1) // FINEST_STRIDE)[:, None, None].unbind(-1)
    rows = ((y1 + y2) / 2 / FINEST_STRIDE).round().long().clamp(min=0).minimum(last_row)
    columns = ((x1 + x2) / 2 / FINEST_STRIDE).round().long().clamp(min=0).minimum(last_column)
    fallback = find_winners(rows, columns, is_box & ~has_location, grids[0])
    fallback = F.pad(fallback, (0, regular.shape[1] - fallback.shape[1]), value=background)
    box_of_rank = F.pad(order, (0, 1), value=background)
    return box_of_rank.gather(1, torch.where(fallback < background, fallback, regular))


def compute_detection_losses(
    outputs: dict[str, Tensor], distances: Tensor, strides: Tensor, labels: Tensor, labelled: Tensor
) -> dg.Losses:
    """Return torchvision's three losses, from each location's label and its distances to its box, in pixels."""
    logits = outputs["cls_logits"][..., 1:]
    predicted = outputs["bbox_regression"]
    foreground = labels > 0
    one_hot = labels[..., None] == torch.arange(1, logits.shape[-1] + 1, device=labels.device)

    is_thin = distances[..., :2] + distances[..., 2:] <= FINEST_STRIDE  # the location may then lie beside its box
    distances = torch.where(foreground[..., None], (distances / strides).clamp(min=1e-3), 1.0)
    ratios = distances[..., :2].minimum(distances[..., 2:]) / distances[..., :2].maximum(distances[..., 2:])
    ratios = torch.where(is_thin, 1.0, ratios)
    centerness = (ratios[..., 0] * ratios[..., 1]).sqrt()

    def compute_area(sides: Tensor) -> Tensor:
        left, top, right, bottom = sides.unbind(-1)
        return (left + right) * (top + bottom)

    intersection = compute_area(predicted.minimum(distances))
    hull = compute_area(predicted.maximum(distances))
    union = compute_area(predicted) + compute_area(distances) - intersection
    giou = intersection / union - (hull - union) / hull
    centerness_loss = F.binary_cross_entropy_with_logits(outputs["bbox_ctrness"][..., 0], centerness, reduction="none")
    is_known = labelled[:, None] | foreground[..., None]  # background may hold a class that its domain does not label
    losses = {
        "class": sigmoid_focal_loss(logits, one_hot.float()) * is_known,
        "box": (1 - giou) * foreground,
        "centerness": centerness_loss * foreground,
    }
    return {name: loss.sum() / foreground.sum().clamp(min=1) for name, loss in losses.items()}


class DGFCOS(dg.Model):
    """FCOS with the DG heads. s sees the top ResNet stage; an instance is a location of the feature pyramid."""

    def __init__(
        self,
        detector: BatchedFCOS,
        num_domains: int,
        alphas: dg.Alphas = dg.ALPHAS,
        method: str = "dg",
        reversal: float = dg.REVERSAL,
        as_written: bool = False,
    ) -> None:
        super().__init__(detector, alphas, method, reversal, as_written)
        self.num_classes = detector.head.classification_head.num_classes - 1
        map_width = detector.backbone.body.channels[-1]
        width = detector.backbone.out_channels

        def build_head(inputs: int, hidden: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

        def build_classifiers() -> nn.ModuleList:
            return nn.ModuleList(build_head(width, width // 4, self.num_classes + 1) for _ in range(num_domains))

        self.image_discriminator = build_head(map_width, width, num_domains)  # s
        self.instance_discriminator = build_head(width, width, num_domains)  # t
        self.erc_classifiers = build_classifiers()  # gamma_D
        self.cel_classifiers = build_classifiers()  # gamma'_D

    def extract(self, images: dg.Images, targets: dg.Targets) -> dg.Features:
        images, targets = dg.pad_batch(images, targets, self.detector.transform, self.num_classes)
        top_stage, pyramid, outputs = self.detector.run_network(images, targets.sizes)

        grids = build_grids(images, pyramid)
        points, strides = build_locations(grids)
        matches = assign_targets(targets, grids)
        boxes = dg.gather_rows(F.pad(targets.boxes, (0, 0, 0, 1)), matches)  # [B, L, 4]; the added row is background
        labels = F.pad(targets.labels, (0, 1)).gather(1, matches)  # [B, L]
        distances = torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)

        is_padding = (points >= targets.sizes.flip(1)[:, None]).any(-1)
        return dg.Features(
            losses=compute_detection_losses(outputs, distances, strides, labels, targets.labelled),
            image_map=top_stage,
            extents=dg.extents(targets.sizes, images),
            instances=torch.cat([level.flatten(2).mT for level in pyramid], dim=1).flatten(0, 1),
            labels=labels.masked_fill(is_padding, dg.IGNORED).flatten(),
            counts=[len(points)] * len(images),
        )


def load(path: str | Path, *args: Any, **options: Any) -> Any:
    """Return a trained detector, to call on paths, PIL images, arrays or tensors. See docs/prediction.md."""
    return dg.import_support("commands", "load()").load_predictor(path, "dg_fcos", build_detector, *args, **options)


def main(argv: Sequence[object] | None = None, model_class: type[DGFCOS] = DGFCOS, **options: Any) -> dg.Outcome:
    """Train, validate and test. Each of `options` becomes a flag, whose value goes to `model_class`."""
    # Imported here, so that the model above also works in a project that has only this file and dg_common.py.
    import datasets
    import evaluate

    with dg.exit_on_error():
        model_name = "" if model_class is DGFCOS else model_class.__name__
        config = dg.parse_config(argv, "dg_fcos", PRESETS, __doc__, model_name, options)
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
