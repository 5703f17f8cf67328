"""DG-DETR: the method on a transformer detector that starts from COCO. Use it for people, vehicles and the like.

pip install transformers timm scipy
python examples/dg_detr.py --data DIR --target NAME --size small    # minutes on a CPU
python examples/dg_detr.py --checkpoint RUN --predict IMAGES
"""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import box_convert, generalized_box_iou, generalized_box_iou_loss

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dg_common as dg

try:
    import timm  # noqa: F401  (transformers builds DETR's ResNet with it)
    import transformers
    from scipy.optimize import linear_sum_assignment
except ImportError as error:
    raise SystemExit("error: dg_detr.py needs: pip install transformers timm scipy") from error

COCO = "hf:facebook/detr-resnet-50"
# A run takes the row "any", then the row of its size. Both sizes are the same network. It trains on whole images, and
# the result is averaged with the initial weights, which keeps more of what COCO taught it.
PRESETS: dict[str, dg.Json] = {
    "any": dict(weights=COCO, optimizer="adamw", lr=1e-5, weight_decay=1e-4, crop=0, blend=0.5),
    "full": dict(image_size=640, batch_size=2, epochs=4, epoch_steps=500),
    "small": dict(image_size=512, batch_size=1, epochs=1, epoch_steps=500),
    "small demo": dict(image_size=128, batch_size=3, lr=1e-4),
}
CLASS_LAYERS = {"rows": (1, 0)}  # one entry for each class, and none before them
# The stem and first stage of timm's ResNet, which transformers leaves trainable. A checkpoint keeps its own list.
FROZEN_LAYERS = ["network.model.backbone.model.conv1.", "network.model.backbone.model.layer1."]


class DETR(nn.Module):
    """Hugging Face's DETR, which takes and returns what torchvision's detectors do.

    It keeps every logit that it was pretrained with, because they compete in one softmax. `rows` says which logit
    stands for each of our classes.
    """

    score_floor = 0.01
    rows: Tensor

    def __init__(self, description: Tensor, num_classes: int, image_size: int) -> None:
        super().__init__()
        self.config: Any = transformers.DetrConfig.from_dict(json.loads(bytes(description.tolist())))
        logit_count = len(self.config.id2label or [])
        if num_classes > logit_count:
            raise dg.InputError(f"these weights have logits for {logit_count} classes, got {num_classes}")
        self.network: Any = transformers.DetrForObjectDetection(self.config)
        for name, module in self.network.named_modules():
            if type(module).__name__ == "DetrFrozenBatchNorm2d":  # the same layer as ours
                self.network.set_submodule(name, dg.FrozenNorm(len(module.weight)))
        for name, parameter in self.named_parameters():
            if name.startswith(tuple(getattr(self.config, "frozen_layers", []))):
                parameter.requires_grad_(False)
        mean, deviation = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
        self.transform = GeneralizedRCNNTransform(image_size, 2 * image_size, mean, deviation, size_divisible=1)
        self.register_buffer("description", description)  # in the state dict, so that a checkpoint needs no download
        self.register_buffer("rows", torch.full([num_classes], -1))

    def assign_class_rows(self) -> Tensor:
        """Return `rows`, after each class that the weights lack has taken a logit that no class uses."""
        unused = sorted(set(range(self.config.num_labels)) - set(self.rows.tolist()))
        for label in torch.nonzero(self.rows < 0)[:, 0]:
            self.rows[label] = unused.pop(0)
        return self.rows

    def run_network(self, images: Tensor, sizes: Tensor) -> tuple[Any, Tensor, Tensor]:
        """Return the transformer's outputs, and each query's logits [B, Q, all] and cx cy w h [B, Q, 4] in 0..1."""
        rows = torch.arange(images.shape[2], device=images.device)
        columns = torch.arange(images.shape[3], device=images.device)
        pixel_mask = dg.is_inside_image(rows, columns, sizes)
        outputs = self.network.model(dg.normalise_images(images, sizes, self.transform), pixel_mask=pixel_mask)
        with dg.set_precision(images.device, torch.float32):  # 16 bits would round the boxes
            queries = outputs.last_hidden_state.float()
            logits = self.network.class_labels_classifier(queries)
            return outputs, logits, self.network.bbox_predictor(queries).sigmoid()

    def detect(self, images: Tensor, sizes: Tensor, score_floor: float) -> dg.Detections:
        _, logits, boxes = self.run_network(images, sizes)
        scores = logits.softmax(-1)[..., self.assign_class_rows()]
        corners = box_convert(boxes, "cxcywh", "xyxy") * sizes.flip(1).repeat(1, 2)[:, None]
        # With NMS, because at a new site two queries can take the same object.
        return dg.select_detections(corners[:, :, None], scores, sizes, score_floor, 0.7)

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        return dg.detect_in_list(self, images)


def read_weights(source: str, size: str) -> dg.InitialWeights:
    """`source` is coco, or hf: and a DETR's repository or directory."""
    if source != "coco" and not source.startswith("hf:"):
        raise dg.InputError(f"DETR starts from a detector: --weights takes coco, hf:REPO or a best.pt, got {source}")
    repository = (COCO if source == "coco" else source).removeprefix("hf:")
    if (model_type := transformers.AutoConfig.from_pretrained(repository).model_type) != "detr":
        raise dg.InputError(f"{source}: expected the model type detr, as {COCO} has, got {model_type}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    network = transformers.DetrForObjectDetection.from_pretrained(repository)
    config: Any = network.config
    config.frozen_layers = FROZEN_LAYERS
    state = network.state_dict(prefix="network.")
    state["description"] = torch.tensor(list(config.to_json_string().encode()), dtype=torch.uint8)
    state["rows"] = torch.arange(config.num_labels)
    return dg.InitialWeights(source, state, [config.id2label[row] for row in range(config.num_labels)])


def build_detector(
    num_classes: int,
    size: str = "full",
    image_size: int = 640,
    weights: str | dg.State | dg.InitialWeights = COCO,
    build_body: dg.BuildBody | None = None,
) -> DETR:
    """Return DETR for labels 1..num_classes. `weights` is coco, hf:REPO or a state dict."""
    if build_body:
        raise dg.InputError("DETR keeps the backbone that it was trained with, so it takes no --backbone")
    if not isinstance(weights, dg.InitialWeights):
        weights = read_weights(weights, size) if isinstance(weights, str) else dg.InitialWeights("weights", weights)
    detector = DETR(weights.state["description"], num_classes, image_size)
    dg.load_detector_state(detector, weights, CLASS_LAYERS)
    return detector


def match_queries(logits: Tensor, boxes: Tensor, rows: Tensor, expected: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """Match one image as DETR does. Return the indices of the chosen queries, and of their objects."""
    overlap = generalized_box_iou(box_convert(boxes, "cxcywh", "xyxy"), box_convert(expected, "cxcywh", "xyxy"))
    cost = config.bbox_cost * torch.cdist(boxes, expected, p=1)
    cost = cost - config.class_cost * logits.softmax(-1)[:, rows] - config.giou_cost * overlap
    queries, objects = linear_sum_assignment(cost.detach().nan_to_num().cpu())
    return dg.copy_to_device(queries, boxes.device), dg.copy_to_device(objects, boxes.device)


class DGDETR(dg.Model):
    """DETR with the DG heads. s sees the encoder's map; an instance is a query, labelled by the matching."""

    def __init__(
        self,
        detector: DETR,
        num_domains: int,
        alphas: dg.Alphas = dg.ALPHAS,
        method: str = "dg",
        reversal: float = dg.REVERSAL,
        as_written: bool = False,
    ) -> None:
        super().__init__(detector, alphas, method, reversal, as_written)
        if isinstance(alphas, str):
            raise dg.InputError("DETR takes no --alphas auto, because its losses do not pass through the map of s")
        self.num_classes = len(detector.rows)
        width = detector.config.d_model

        def build_head(hidden: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

        def build_classifiers() -> nn.ModuleList:
            return nn.ModuleList(build_head(width // 4, self.num_classes + 1) for _ in range(num_domains))

        self.image_discriminator = build_head(width, num_domains)  # s
        self.instance_discriminator = build_head(width, num_domains)  # t
        self.erc_classifiers = build_classifiers()  # gamma_D
        self.cel_classifiers = build_classifiers()  # gamma'_D

    def extract(self, images: dg.Images, targets: dg.Targets) -> dg.Features:
        detector, config = self.detector, self.detector.config
        images, targets = dg.pad_batch(images, targets, detector.transform, self.num_classes)
        outputs, logits, boxes = detector.run_network(images, targets.sizes)
        no_object = config.num_labels  # the last logit
        rows = F.pad(detector.assign_class_rows(), (1, 0), value=no_object)  # the logit of each label, from 0

        labels = rows.new_zeros(logits.shape[:2])  # [B, Q]
        matched_boxes, expected_boxes = [], []
        for index, (target, size) in enumerate(zip(targets, targets.sizes, strict=True)):
            expected = box_convert(target["boxes"] / size.flip(0).repeat(2), "xyxy", "cxcywh")
            queries, objects = match_queries(logits[index], boxes[index], rows[target["labels"]], expected, config)
            labels[index, queries] = target["labels"][objects]
            matched_boxes.append(boxes[index, queries])
            expected_boxes.append(expected[objects])

        matched, expected = torch.cat(matched_boxes), torch.cat(expected_boxes)
        corners = [box_convert(part, "cxcywh", "xyxy") for part in (matched, expected)]
        weights = F.pad(logits.new_ones(no_object), (0, 1), value=config.eos_coefficient)
        count = max(1, len(matched))
        losses = {
            "class": F.cross_entropy(logits.flatten(0, 1), rows[labels].flatten(), weights),
            "box": config.bbox_loss_coefficient * F.l1_loss(matched, expected, reduction="sum") / count,
            "giou": config.giou_loss_coefficient * generalized_box_iou_loss(*corners, reduction="sum") / count,
        }
        tokens = outputs.encoder_last_hidden_state  # [B, H * W, width], at a stride of 32, or 16 if it is dilated
        shapes = [[math.ceil(side / stride) for side in images.shape[2:]] for stride in (32, 16)]
        shape = next(shape for shape in shapes if math.prod(shape) == tokens.shape[1])
        return dg.Features(
            losses=losses,
            image_map=tokens.mT.unflatten(2, shape),
            extents=dg.extents(targets.sizes, images),
            instances=outputs.last_hidden_state.flatten(0, 1),
            labels=labels.flatten(),
            counts=[config.num_queries] * len(images),
        )


def load(path: str | Path, *args: Any, **options: Any) -> Any:
    """Return a trained detector, to call on paths, PIL images, arrays or tensors. See docs/prediction.md."""
    return dg.import_support("commands", "load()").load_predictor(path, "dg_detr", build_detector, *args, **options)


def main(argv: Sequence[object] | None = None, model_class: type[DGDETR] = DGDETR, **options: Any) -> dg.Outcome:
    """Train, validate and test. Each of `options` becomes a flag, whose value goes to `model_class`."""
    # Imported here, so that the model above also works in a project that has only this file and dg_common.py.
    import datasets
    import evaluate

    with dg.exit_on_error():
        model_name = "" if model_class is DGDETR else model_class.__name__
        config = dg.parse_config(argv, "dg_detr", PRESETS, __doc__, model_name, options)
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
        query_count = detector.config.num_queries
        if crowded_count := sum((~record.crowd).sum() > query_count for record in splits.records):
            dg.log_message(
                f"{crowded_count} image(s) hold more objects than DETR's {query_count} queries. Try dg_fcos.py."
            )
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
