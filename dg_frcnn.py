"""DG Faster R-CNN (Fig. 4): torchvision's Faster R-CNN, trained to work in domains that it has not seen.

python dg_frcnn.py                               # a generated demo, minutes on a CPU
python dg_frcnn.py --data gwhd                   # Table 3; downloads the data
python dg_frcnn.py --data DIR --target NAME      # your own images, one subdirectory per domain
python dg_frcnn.py --checkpoint RUN --predict IMAGES
"""

import math
import sys
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import ResNet18_Weights, ResNet50_Weights, get_model, get_weight, mobilenet_v3_large
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection._utils import _topk_min
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import _mobilenet_extractor
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign, batched_nms, box_iou
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

import dg_common as dg

GWHD_ALPHAS = (0.5, 0.5, 0.5, 0.075, 0.0001)
# A run takes the row "any", then the row of its size, then the row of its size and data set. The rows of the paper's
# sets are from section 5, except for the epochs and GWHD's rate (see docs/method.md). Sizes and steps that no row
# gives are derived from the data.
PRESETS: dict[str, dg.Json] = {
    "any": dict(weights="imagenet", optimizer="adamw", weight_decay=5e-4),
    "full": dict(weights="coco", optimizer="sgd", lr=2e-3, batch_size=2, epochs=50),
    "full gwhd": dict(
        image_size=1024, crop=0, epoch_steps=0, weights="imagenet", optimizer="adamw", lr=1e-4, alphas=GWHD_ALPHAS
    ),
    "full driving": dict(image_size=600, crop=0, epoch_steps=0),
    "full urpc": dict(image_size=640, crop=0, epoch_steps=0),
    "small": dict(lr=7e-4, batch_size=4, epochs=1),
    "small gwhd": dict(image_size=512, crop=128, epoch_steps=2500, alphas=GWHD_ALPHAS),
    "full demo": dict(weights="none"),
    "small demo": dict(weights="none", image_size=96, crop=0, lr=1e-3, batch_size=8, epochs=3, epoch_steps=100),
}
PUBLISHED_WEIGHTS = {
    ("imagenet", "full"): ResNet50_Weights.IMAGENET1K_V1,
    ("imagenet", "small"): ResNet18_Weights.IMAGENET1K_V1,
    ("coco", "full"): get_weight("FasterRCNN_ResNet50_FPN_Weights.COCO_V1"),
    ("coco", "small"): get_weight("FasterRCNN_MobileNet_V3_Large_FPN_Weights.COCO_V1"),
}
# See dg.load_detector_state.
CLASS_LAYERS = {"roi_heads.box_predictor.cls_score.": (1, 1), "roi_heads.box_predictor.bbox_pred.": (1, 4)}
BACKGROUND, UNUSED = -1, -2  # in place of a box's index, for an anchor or a proposal


def read_weights(source: str, size: str) -> dg.InitialWeights:
    """`source` is imagenet, coco, none or a file."""
    if source == "none":
        return dg.InitialWeights(source, {})
    if source not in ("imagenet", "coco"):
        return dg.read_weights_file(source)
    weights = PUBLISHED_WEIGHTS[source, size]
    with dg.name_errors(f"--weights {source}: cannot download {weights.url}; save it and give the file"):
        state = dg.drop_batch_counts(weights.get_state_dict(check_hash=True))
    if (source, size) == ("coco", "full"):  # trained with an eps of 0 in the norms: rescale them for our eps of 1e-5
        for key, variance in state.items():
            if key.endswith("running_var"):
                state[key.replace("running_var", "weight")].mul_((1 + 1e-5 / variance).sqrt())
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


class BatchedFasterRCNN(FasterRCNN):
    """torchvision's Faster R-CNN, with methods for a padded batch."""

    score_floor = 0.001  # at torchvision's 0.05, a well-trained network loses its hardest objects
    base_anchors: Tensor  # [levels, A, 4], around the origin

    def run_network(self, images: Tensor, sizes: Tensor) -> tuple[dict[str, Tensor], list[Tensor], Tensor, Tensor]:
        """Return the feature pyramid, each level's anchors [H, W, A, 4], and the RPN's logits and offsets [B, N, 4]."""
        pyramid = self.backbone(dg.normalise_images(images, sizes, self.transform))
        anchors = []
        for level, base_anchors in zip(pyramid.values(), self.base_anchors.unbind(), strict=True):
            grid = dg.build_grid(images, level)
            y, x = torch.meshgrid(grid.y, grid.x, indexing="ij")
            anchors.append(torch.stack([x, y, x, y], dim=-1)[:, :, None] + base_anchors)
        logits, offsets = (
            torch.cat([output.permute(0, 2, 3, 1).flatten(1) for output in outputs], dim=1).float()
            for outputs in self.rpn.head(list(pyramid.values()))
        )
        return pyramid, anchors, logits, offsets.reshape(logits.shape[0], -1, 4)

    def propose(self, anchors: list[Tensor], logits: Tensor, offsets: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the proposals [B, P, 4], best first, and a mask [B, P] that is False in their padding."""
        boxes, scores, levels = [], [], []
        start = 0
        for level, level_anchors in enumerate(anchor.flatten(0, 2) for anchor in anchors):
            end = start + level_anchors.shape[0]
            best, indices = select_top(logits[:, start:end], self.rpn.pre_nms_top_n())
            boxes.append(decode_boxes(dg.gather_rows(offsets, start + indices), level_anchors[indices], (1, 1)))
            scores.append(best.sigmoid())
            levels.append(torch.full_like(indices, level))
            start = end
        all_boxes, all_scores = dg.clip_boxes(torch.cat(boxes, dim=1), sizes[:, None]), torch.cat(scores, dim=1)
        is_valid = (all_boxes[..., 2:] - all_boxes[..., :2]).amin(-1) >= self.rpn.min_size
        all_scores = torch.where(is_valid & (all_scores >= self.rpn.score_thresh), all_scores, -1.0)
        groups = torch.cat(levels, dim=1) + len(anchors) * torch.arange(logits.shape[0], device=logits.device)[:, None]
        all_scores = suppress_boxes(all_boxes, all_scores, groups, self.rpn.nms_thresh)
        best, indices = select_top(all_scores, self.rpn.post_nms_top_n())
        return dg.gather_rows(all_boxes, indices), best >= 0

    def detect(self, images: Tensor, sizes: Tensor, score_floor: float) -> dg.Detections:
        pyramid, anchors, logits, offsets = self.run_network(images, sizes)
        proposals, is_valid = self.propose(anchors, logits, offsets, sizes)
        count = is_valid.sum(1).max().clamp(min=1)
        proposals, is_valid = proposals[:, :count], is_valid[:, :count]
        pooled = self.roi_heads.box_roi_pool(pyramid, list(proposals.unbind()), [images.shape[2:]])
        logits, offsets = self.roi_heads.box_predictor(self.roi_heads.box_head(pooled))
        shape = proposals.shape[0], proposals.shape[1], logits.shape[1]
        scores = logits.float().softmax(-1).reshape(shape) * is_valid[..., None]
        boxes = decode_boxes(offsets.float().reshape(*shape, 4), proposals[:, :, None], (10, 5))
        return dg.select_detections(boxes[:, :, 1:], scores[:, :, 1:], sizes, score_floor, self.roi_heads.nms_thresh)


def build_detector(
    num_classes: int,
    size: str = "full",
    image_size: int = 1024,
    weights: str | dg.State | dg.InitialWeights = "imagenet",
    build_body: dg.BuildBody | None = None,
) -> BatchedFasterRCNN:
    """Return Faster R-CNN for labels 1..num_classes. `weights` is imagenet, coco, none, a file or a state dict."""
    dg.check_choice("size", size, ["full", "small"])
    if not isinstance(weights, dg.InitialWeights):
        weights = read_weights(weights, size) if isinstance(weights, str) else dg.InitialWeights("weights", weights)
    backbone: Any
    parts: dict[str, Any] = {"num_classes": num_classes + 1}
    if "backbone.body.0.0.weight" in weights.state:  # torchvision's small COCO detector, which has a MobileNetV3
        strides = [32, 32]
        backbone = _mobilenet_extractor(mobilenet_v3_large(norm_layer=dg.FrozenNorm), fpn=True, trainable_layers=3)
        parts["rpn_anchor_generator"] = AnchorGenerator([(32, 64, 128, 256, 512)] * 3, [(0.5, 1.0, 2.0)] * 3)
        parts["rpn_score_thresh"] = 0.05
    else:
        name, width, strides = ("resnet50", 256, [4, 8, 16, 32]) if size == "full" else ("resnet18", 64, [8, 16])
        body: Any = build_body(strides, True) if build_body else build_resnet(name, strides, weights)
        fpn = FeaturePyramidNetwork(body.channels, width, LastLevelMaxPool())
        backbone = nn.Sequential(OrderedDict(body=body, fpn=fpn))
        backbone.out_channels = width
        if size == "small":
            parts = {
                "rpn_anchor_generator": AnchorGenerator([(24, 40), (56, 80), (112, 160)], [(0.5, 1.0, 2.0)] * 3),
                "rpn_pre_nms_top_n_train": 200,
                "rpn_post_nms_top_n_train": 200,
                "rpn_post_nms_top_n_test": 500,
                "box_roi_pool": MultiScaleRoIAlign(["0", "1"], output_size=5, sampling_ratio=1),
                "box_head": TwoMLPHead(64 * 5 * 5, 256),
                "box_predictor": FastRCNNPredictor(256, num_classes + 1),
                "box_batch_size_per_image": 64,
            }
    parts["box_detections_per_img"] = sys.maxsize  # torchvision's 100 would cap the recall of crowded images
    parts["box_score_thresh"] = BatchedFasterRCNN.score_floor
    detector = BatchedFasterRCNN(backbone, min_size=image_size, max_size=2 * image_size, **parts)
    detector.register_buffer("base_anchors", torch.stack(detector.rpn.anchor_generator.cell_anchors), persistent=False)
    # torchvision would infer the levels' strides from the first batch, wrongly if that is a thin one.
    pool = detector.roi_heads.box_roi_pool
    pool.scales = [1 / stride for stride in strides]
    pool.map_levels = LevelMapper(int(math.log2(strides[0])), int(math.log2(strides[-1])))
    if weights.state and "conv1.weight" not in weights.state:
        dg.load_detector_state(detector, weights, CLASS_LAYERS)
    return detector


# torchvision's box coding, matching, sampling and pooling, for a whole batch and with static shapes


def select_top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the highest `count` values of each row, or all of a shorter row, and their indices."""
    return values.topk(_topk_min(values, count, 1) if torch.jit.is_tracing() else min(count, values.shape[1]))


@torch.compiler.disable
def suppress_boxes(boxes: Tensor, scores: Tensor, groups: Tensor, max_iou: float) -> Tensor:
    """Return `scores` with -1 for what NMS removes. This is the one part of a step that waits for the device."""
    keep = batched_nms(boxes.flatten(0, 1), scores.flatten(), groups.flatten(), max_iou)
    return torch.full_like(scores, -1).flatten().scatter(0, keep, scores.flatten()[keep]).reshape_as(scores)


def encode_boxes(boxes: Tensor, references: Tensor, weights: tuple[int, int]) -> Tensor:
    """Return the offsets from `references` to `boxes`. `weights` multiply those of the centre and of the size."""
    sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-6)  # padding has no size
    reference_sizes = (references[..., 2:] - references[..., :2]).clamp(min=1e-6)
    shifts = (boxes[..., :2] + sizes / 2 - references[..., :2] - reference_sizes / 2) / reference_sizes
    return torch.cat([weights[0] * shifts, weights[1] * (sizes / reference_sizes).log()], dim=-1)


def decode_boxes(offsets: Tensor, references: Tensor, weights: tuple[int, int]) -> Tensor:
    reference_sizes = references[..., 2:] - references[..., :2]
    centres = references[..., :2] + reference_sizes * (0.5 + offsets[..., :2] / weights[0])
    sizes = reference_sizes * (offsets[..., 2:] / weights[1]).clamp(max=math.log(1000 / 16)).exp()
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def match_anchors(anchors: list[Tensor], targets: dg.PaddedTargets, matcher: Any) -> Tensor:
    """Return each anchor's box [B, N] as an index, or BACKGROUND or UNUSED. Every box gets its best anchors.

    On a grid, an intersection is a column's width times a row's height, so only the last steps have the full size.
    """
    x1, y1, x2, y2 = targets.boxes[..., None, None].unbind(2)  # [B, M, 1, 1]
    levels, best_ious = [], []
    for level_anchors in anchors:
        first_row, first_column = level_anchors[0].permute(2, 1, 0), level_anchors[:, 0].permute(2, 1, 0)
        widths = (first_row[2].minimum(x2) - first_row[0].maximum(x1)).clamp(min=0)  # [B, M, A, W]
        heights = (first_column[3].minimum(y2) - first_column[1].maximum(y1)).clamp(min=0)  # [B, M, A, H]
        anchor_areas = (first_row[2] - first_row[0])[:, :1] * (first_row[3] - first_row[1])[:, :1]
        area_sums = (x2 - x1) * (y2 - y1) + anchor_areas  # [B, M, A, 1]
        best_intersections = widths.amax(-1, keepdim=True) * heights.amax(-1, keepdim=True)
        best_ious.append(best_intersections / (area_sums - best_intersections))
        levels.append((widths, heights, area_sums))
    best_iou = torch.where(targets.labels > 0, torch.cat(best_ious, dim=2).amax((2, 3)), 2.0)  # [B, M]

    matches = []
    for widths, heights, area_sums in levels:
        intersections = heights[..., :, None] * widths[..., None, :]  # [B, M, A, H, W]
        ious = intersections / (area_sums[..., None] - intersections)
        is_best_of_a_box = (ious >= (1 - 1e-6) * best_iou[..., None, None, None]).any(1)
        iou, indices = ious.max(1)
        unmatched = torch.where(iou < matcher.low_threshold, BACKGROUND, UNUSED)
        level_matches = torch.where(is_best_of_a_box | (iou >= matcher.high_threshold), indices, unmatched)
        matches.append(level_matches.permute(0, 2, 3, 1).flatten(1))
    return torch.cat(matches, dim=1)


def sample_matches(matches: Tensor, sampler: Any) -> tuple[Tensor, Tensor]:
    """Draw positives up to the sampler's fraction, then negatives. Return indices [B, S] and the matches there."""
    priorities = torch.rand(matches.shape, device=matches.device)
    count = min(sampler.batch_size_per_image, matches.shape[1])
    max_positives = int(sampler.batch_size_per_image * sampler.positive_fraction)
    positive_priorities, positives = select_top(torch.where(matches >= 0, priorities, -1.0), max_positives)
    negative_priorities, negatives = select_top(torch.where(matches == BACKGROUND, priorities, -1.0), count)
    is_padding = torch.cat([positive_priorities, negative_priorities], dim=1) < 0
    order = is_padding.int().argsort(dim=1, stable=True)[:, :count]
    indices = torch.cat([positives, negatives], dim=1).gather(1, order)
    return indices, matches.gather(1, indices).masked_fill(is_padding.gather(1, order), UNUSED)


def compute_box_loss(
    offsets: Tensor, references: Tensor, matches: Tensor, boxes: Tensor, weights: tuple[int, int]
) -> Tensor:
    """Return the smooth L1 loss of the positives, divided by the number of samples."""
    expected = encode_boxes(dg.gather_rows(boxes, matches.clamp(min=0)), references, weights)
    losses = F.smooth_l1_loss(offsets, expected, beta=1 / 9, reduction="none").sum(-1)
    return (losses * (matches >= 0)).sum() / (matches != UNUSED).sum().clamp(min=1)


def pool_rois(levels: list[Tensor], rois: Tensor, pool: Any) -> Tensor:
    """Return MultiScaleRoIAlign's output [B * S, C, size, size], as weighted sums of rows of all levels."""
    levels = levels[: len(pool.scales)]
    batch_size, size, ratio = len(rois), pool.output_size[0], pool.sampling_ratio
    x1, y1, x2, y2 = rois[..., None].unbind(2)  # [B, S, 1]
    mapper = pool.map_levels
    level_indices = (mapper.lvl0 + (((x2 - x1) * (y2 - y1)).sqrt() / mapper.s0).log2() + mapper.eps).floor()
    level_indices = level_indices.clamp(mapper.k_min, mapper.k_max) - mapper.k_min

    def look_up(values: Sequence[float]) -> Tensor:
        return torch.stack([(level_indices == index) * value for index, value in enumerate(values)]).sum(0)

    def interpolate(low: Tensor, high: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Along one axis: the cells [B, S, size, 2 * ratio] that each bin averages, and their weights."""
        ticks = (torch.arange(size * ratio, device=rois.device) + 0.5) / (size * ratio)
        points = low * scales + ticks * ((high - low) * scales).clamp(min=1)
        clipped = points.minimum(length - 1)
        cells = torch.stack([clipped.long(), (clipped.long() + 1).minimum(length - 1)], dim=-1)
        weights = torch.stack([1 - clipped.frac(), clipped.frac()], dim=-1) * (points <= length)[..., None] / ratio
        return cells.view(batch_size, -1, size, 2 * ratio), weights.view(batch_size, -1, size, 2 * ratio)

    def combine(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        return rows[:, :, :, None, :, None], columns[:, :, None, :, None, :]

    scales = look_up(pool.scales)
    widths = look_up([level.shape[3] for level in levels])
    columns, column_weights = interpolate(x1, x2, widths)
    rows, row_weights = interpolate(y1, y2, look_up([level.shape[2] for level in levels]))
    cell_counts = [level.shape[2] * level.shape[3] for level in levels]
    starts = look_up([sum(cell_counts[:index]) for index in range(len(levels))])
    starts = starts + sum(cell_counts) * torch.arange(batch_size, device=rois.device)[:, None, None]
    indices = torch.add(*combine(starts[..., None] + rows * widths[..., None], columns)).flatten(4).flatten(0, 3)
    weights = torch.mul(*combine(row_weights, column_weights)).flatten(4).flatten(0, 3)
    table = torch.cat([level.flatten(2).mT for level in levels], dim=1).flatten(0, 1).float()
    pooled = F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
    return pooled.view(-1, size, size, table.shape[1]).permute(0, 3, 1, 2)


class DGFasterRCNN(dg.Model):
    """Faster R-CNN with the DG heads. s sees the finest FPN level; an instance is a sampled RoI after the box head."""

    def __init__(
        self,
        detector: BatchedFasterRCNN,
        num_domains: int,
        alphas: dg.Alphas = dg.ALPHAS,
        method: str = "dg",
        reversal: float = dg.REVERSAL,
        as_written: bool = False,
    ) -> None:
        super().__init__(detector, alphas, method, reversal, as_written)
        self.num_classes = detector.roi_heads.box_predictor.cls_score.out_features - 1
        map_width = detector.backbone.out_channels
        width = detector.roi_heads.box_predictor.cls_score.in_features

        def build_head(inputs: int, hidden: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

        def build_classifiers() -> nn.ModuleList:
            return nn.ModuleList(build_head(width, 8 + width // 64, self.num_classes + 1) for _ in range(num_domains))

        self.image_discriminator = build_head(map_width, map_width, num_domains)  # s
        self.instance_discriminator = build_head(width, map_width, num_domains)  # t
        self.erc_classifiers = build_classifiers()  # gamma_D
        self.cel_classifiers = build_classifiers()  # gamma'_D

    def extract(self, images: dg.Images, targets: dg.Targets) -> dg.Features:
        detector = self.detector
        rpn, roi_heads = detector.rpn, detector.roi_heads
        images, targets = dg.pad_batch(images, targets, detector.transform, self.num_classes)
        pyramid, anchors, logits, offsets = detector.run_network(images, targets.sizes)
        levels = list(pyramid.values())

        # The first stage
        indices, matches = sample_matches(match_anchors(anchors, targets, rpn.proposal_matcher), rpn.fg_bg_sampler)
        is_used = matches != UNUSED
        objectness = F.binary_cross_entropy_with_logits(
            logits.gather(1, indices), (matches >= 0).float(), reduction="none"
        )
        sampled_anchors = torch.cat([level_anchors.flatten(0, 2) for level_anchors in anchors])[indices]
        losses = {
            "objectness": (objectness * is_used).sum() / is_used.sum().clamp(min=1),
            "proposal": compute_box_loss(
                dg.gather_rows(offsets, indices), sampled_anchors, matches, targets.boxes, (1, 1)
            ),
        }

        # The second stage. The true boxes are candidates too.
        proposals, is_valid = detector.propose(anchors, logits.detach(), offsets.detach(), targets.sizes)
        candidates = torch.cat([proposals, targets.boxes], dim=1)
        is_valid = torch.cat([is_valid, targets.labels > 0], dim=1)
        iou, matches = box_iou(targets.boxes, candidates).nan_to_num(0).max(1)
        matches = torch.where(iou >= roi_heads.proposal_matcher.high_threshold, matches, BACKGROUND)
        indices, matches = sample_matches(matches.masked_fill(~is_valid, UNUSED), roi_heads.fg_bg_sampler)
        rois = dg.gather_rows(candidates, indices)  # [B, S, 4]
        classes = targets.labels.gather(1, matches.clamp(min=0)) * (matches >= 0)  # [B, S]
        labels = classes.masked_fill(matches == UNUSED, dg.IGNORED).flatten()
        instances = roi_heads.box_head(pool_rois(levels, rois, roi_heads.box_roi_pool))  # [B * S, width]
        logits, offsets = roi_heads.box_predictor(instances)
        offsets = dg.gather_rows(offsets.float().view(len(labels), -1, 4), classes.view(-1, 1)).view_as(rois)
        class_loss = F.cross_entropy(logits.float(), labels, ignore_index=dg.IGNORED, reduction="sum")
        losses["class"] = class_loss / (labels != dg.IGNORED).sum().clamp(min=1)
        losses["box"] = compute_box_loss(offsets, rois, matches, targets.boxes, (10, 5))
        return dg.Features(
            losses=losses,
            image_map=levels[0],
            extents=dg.extents(targets.sizes, images),
            instances=instances,
            labels=labels,
            counts=[rois.shape[1]] * len(images),
        )


def load(path: str | Path, *args: Any, **options: Any) -> Any:
    """Return a trained detector, to call on paths, PIL images, arrays or tensors. See docs/prediction.md."""
    return dg.import_support("commands", "load()").load_predictor(path, "dg_frcnn", build_detector, *args, **options)


def main(
    argv: Sequence[object] | None = None, model_class: type[DGFasterRCNN] = DGFasterRCNN, **options: Any
) -> dg.Outcome:
    """Train, validate and test. Each of `options` becomes a flag, whose value goes to `model_class`."""
    # Imported here, so that the model above also works in a project that has only this file and dg_common.py.
    import datasets
    import evaluate

    with dg.exit_on_error():
        model_name = "" if model_class is DGFasterRCNN else model_class.__name__
        config = dg.parse_config(argv, "dg_frcnn", PRESETS, __doc__, model_name, options)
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
