"""The paper: each equation's value and gradient, Algorithm 1, the three detectors, its data sets and its metrics."""

import fcntl
import hashlib
import http.server
import json
import math
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from pytest import approx
from torch import nn

import datasets
import dg_common as dg
import dg_fcos
import dg_frcnn
import dg_yolov3
import evaluate
from datasets import load_splits
from evaluate import DIFFICULT, CountingRule, GroundTruth, Matches, choose_threshold, compute_metrics, concatenate_boxes

ROOT = Path(__file__).parent
MODELS = {dg_fcos: dg_fcos.DGFCOS, dg_frcnn: dg_frcnn.DGFasterRCNN, dg_yolov3: dg_yolov3.DGYOLOv3}
every_script = pytest.mark.parametrize("script", MODELS, ids=lambda script: script.__name__)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def require_module(module):
    """An optional package. CI has them all, so there a missing one is a failure."""
    return __import__(module, fromlist=["_"]) if os.environ.get("CI") else pytest.importorskip(module)


def build_small_model(script, domains=3, weights="none", seed=0, **options):
    torch.manual_seed(seed)
    return MODELS[script](script.build_detector(2, "small", 64, weights), domains, **options)


def make_batch(domains=(0, 1, 2), seed=0, boxes=(2, 1, 3), shapes=((64, 64),)):
    generator, images, targets = torch.Generator().manual_seed(seed), [], []
    for index in range(len(domains)):
        count = boxes[index % len(boxes)]
        corner = torch.rand(count, 2, generator=generator) * 25
        size = 14 + torch.rand(count, 2, generator=generator) * 20
        images.append(torch.rand(3, *shapes[index % len(shapes)], generator=generator))
        targets.append({"boxes": torch.cat([corner, corner + size], 1), "labels": torch.arange(count) % 2 + 1})
    return images, targets, list(domains)


def copy_state(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def are_equal(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def write_image(path, size=(100, 80), **options):
    """Write an image whose pixels depend on its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(zlib.crc32(str(path.parts[-4:]).encode())).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).resize(size).save(path, **options)
    return path


def list_objects(record):
    rows = zip(record.labels, record.boxes.astype(float).round(2).tolist(), record.crowd, strict=True)
    return [(name, *box) + ("crowd",) * bool(crowd) for name, box, crowd in rows]


def list_all_objects(data):
    return {data.get_name(record): list_objects(record) for split in data.as_dict().values() for record in split}


def count_warnings(data):
    return {description: len(locations) for description, locations in data.warnings.items()}


def build_coco(files, rows, categories):
    return {
        "images": [{"id": index, "file_name": name, "width": 100, "height": 80} for index, name in enumerate(files)],
        "annotations": [dict(zip(("image_id", "category_id", "bbox", "iscrowd"), row, strict=False)) for row in rows],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }


def write_gwhd(root, prefix="competition", domains=("ULiège_1", "b", "c", "d")):
    rows = {"train": [0, 0, 1, 1], "val": [2], "test": [3, 3]}
    for split, indices in rows.items():
        lines = [f"{split}{n}.png,10 10 40 40;50.5 20 120 70;101 5 110 9,{domains[d]}" for n, d in enumerate(indices)]
        lines += [f"{split}9.png,no_box,{domains[indices[0]]}"]
        write_file(root / f"{prefix}_{split}.csv", "\n".join(["image_name,BoxesString,domain", *lines]))
        for line in lines:
            write_image(root / "images" / line.split(",")[0], format="JPEG")
    return root


def compute_coco_precision(truth_path, found_path, cap):
    """pycocotools' precision [IoU, recall, class], with NaN for absent classes."""
    truth = require_module("pycocotools.coco").COCO(str(truth_path))
    evaluator = require_module("pycocotools.cocoeval").COCOeval(truth, truth.loadRes(str(found_path)), "bbox")
    evaluator.params.maxDets, evaluator.params.areaRng = [cap or 10**6], [[0, 1e10]]
    evaluator.evaluate(), evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0, 0]
    return np.where(precision < 0, np.nan, precision)


def read_log(directory):
    return [json.loads(line) | {"seconds": 0} for line in (directory / "log.jsonl").read_text().splitlines()]


def read_outcome(directory):
    weights = [torch.load(directory / "last.pt")["trainer"]["model"], torch.load(directory / "best.pt")["detector"]]
    digests = [hashlib.md5(x.contiguous().numpy()).digest() for state in weights for x in state.values()]
    return digests, read_log(directory), (directory / "predictions.json").read_text()


def run_two_processes(program, *arguments):
    """Two processes on this machine."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", program]
    loopback = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*launcher, *arguments], cwd=program.parent, env=os.environ | loopback, check=True, timeout=200)


def parse_config(script, *flags):
    return dg.parse_config(flags, script.__name__, script.PRESETS)


def load_batches(splits, steps, first_step=0, workers=None, alternating=False, **settings):
    config = dg.Config(**{"batch_size": 2, "image_size": 96, "crop": 0, "flip": True} | settings)
    dataset = datasets.TrainingDataset(splits, config)
    sampler = dg.DomainSampler(dataset.domains, config.batch_size, steps, alternating=alternating, with_seeds=True)
    sampler.next_step = first_step
    return list(datasets.ThreadedDataLoader(dataset, sampler, workers))


def extract_sample(trainer, batch):
    return trainer.extract(*trainer.move_batch(batch), torch.full([3], 0.5))


def pad_boxes(boxes, labels, size):
    return dg.pad_targets([{"boxes": boxes, "labels": torch.as_tensor(labels)}], [size], len(boxes) + 2, 2)


def make_trainer(model, optimizer="adamw", lr=1e-3, steps=10, **options):
    options = {"precision": "float32"} | options
    trainer = dg.Trainer(model, dg.make_optimizer(model, optimizer, lr, 0.1), steps, **options)
    trainer.steps = 1  # the GRL's ramp starts at zero
    return trainer


def iterate_inner_batches(domains=3):
    for domain in range(domains):
        yield make_batch([domain] * 2, seed=domain)
        yield make_batch([other for other in range(domains) if other != domain], seed=9)


def step_on_rows(trainer, batch):
    """Take a step whose inner batches are rows of the main one, with the same RoIs and BatchNorm statistics."""
    domains, original_extract = torch.tensor(batch[2]), trainer.extract
    masks = [domains >= 0]
    masks += [(domains == domain) == is_own for domain in domains.unique() for is_own in (True, False)]

    def extract_rows(images, targets, shifted_domains, _):
        torch.manual_seed(0)
        losses, sample = original_extract(images, targets, shifted_domains, torch.full([3], 0.5))
        rows = masks.pop(0)
        return losses, dg.Sample(*(x[rows] for x in sample[:4]))

    trainer.extract = extract_rows
    return trainer.step(batch, iter([batch] * len(masks)))


def get_part_names(names):
    """Which parts of a model these parameters belong to, such as "detector" or "erc_classifiers.1"."""
    return {".".join(name.split(".")[: 2 if "classifiers" in name else 1]) for name in names}


def add_domains(batch):
    images, targets, domains = batch
    return images, [target | {"domain": domain} for target, domain in zip(targets, domains, strict=True)]


def copy_gradients(module):
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


def flatten_state(state):
    return torch.cat([value.flatten() for value in state.values()])


# The five losses


def build_linear(*rows):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer


def build_worked_example():
    """Two images of domains 0 and 1. As logits, (ln 3, 0) is the probabilities (3/4, 1/4)."""
    a, b, even = [math.log(3), 0.0], [0.0, math.log(3)], [0.0, 0.0]
    return dg.Sample(
        torch.tensor([[a, a], [a, a]]),
        torch.tensor([[a, even], [b, b]]),
        torch.tensor([[0, 1], [1, 0]]),
        torch.tensor([0, 1]),
    )


def test_loss_values_match_worked_example():
    sample, keep, swap = build_worked_example(), build_linear([1, 0], [0, 1]), build_linear([0, 1], [1, 0])
    classifiers = nn.ModuleList([keep, swap, build_linear([0, 0], [0, 0])])

    def expect_cross_entropy(*probabilities):
        return approx(-np.mean(np.log(probabilities)), rel=1e-5)

    assert dg.compute_domain_loss(keep, sample.points, sample.domains, 1).item() == expect_cross_entropy(
        3 / 4, 3 / 4, 1 / 4, 1 / 4
    )
    assert dg.compute_domain_loss(keep, sample.instances, sample.domains, 1).item() == expect_cross_entropy(
        3 / 4, 1 / 2, 3 / 4, 3 / 4
    )
    assert dg.compute_cst_loss(keep, keep, sample, 1).item() == approx(
        (math.hypot(1 / 8, 1 / 8) + math.hypot(1 / 2, 1 / 2)) / 2
    )
    assert dg.compute_erc_loss(classifiers, sample, 1).item() == expect_cross_entropy(3 / 4, 1 / 2, 1 / 4, 3 / 4)
    assert dg.compute_cel_own_loss(classifiers, sample).item() == expect_cross_entropy(3 / 4, 1 / 2, 1 / 4, 3 / 4)
    assert dg.compute_cel_cross_loss(
        [swap], sample._replace(domains=sample.domains - 1)
    ).item() == expect_cross_entropy(1 / 4, 1 / 2)
    assert dg.compute_cel_cross_loss(classifiers, sample).item() == expect_cross_entropy(
        1 / 4, 1 / 2, 3 / 4, 1 / 4, *[1 / 2] * 4
    )

    model = SimpleNamespace(image_discriminator=keep, instance_discriminator=swap)
    model.erc_classifiers, model.cel_classifiers = nn.ModuleList([keep, keep]), nn.ModuleList([keep, swap])
    alphas = dict(zip(dg.TERMS, (2, 3, 5, 7, 11), strict=True))
    losses = dg.compute_weighted_losses(model, sample, dg.Objective(alphas, 1), 1)
    assert losses["dadv"].item() / 2 == expect_cross_entropy(3 / 4, 3 / 4, 1 / 4, 1 / 4)
    assert losses["dins"].item() / 3 == expect_cross_entropy(1 / 4, 1 / 2, 1 / 4, 1 / 4)
    assert losses["cst"].item() / 5 == approx(math.hypot(3 / 8, 3 / 8) / 2)
    assert losses["erc"].item() / 7 == expect_cross_entropy(3 / 4, 1 / 2, 3 / 4, 1 / 4)
    assert losses["cel"].item() / 11 / 2 == expect_cross_entropy(3 / 4, 1 / 2, 1 / 4, 3 / 4, 1 / 4, 1 / 2, 3 / 4, 1 / 4)
    accuracies = dg.compute_discriminator_accuracies(model, sample, dg.Objective(alphas, 1))
    assert (accuracies["image_accuracy"], accuracies["instance_accuracy"]) == (0.5, 0.25)


DEFAULT_OBJECTIVE = dg.Objective(dict.fromkeys(dg.TERMS, 1.0), reversal=0.3)
AS_WRITTEN = dg.Objective(dict.fromkeys(dg.TERMS, 0.25), reversal=0.3, as_written=True)
TERMS = {  # the loss; the factor on its true gradient at the features; the heads that descend it
    "dadv": (lambda m, x: dg.compute_dg_losses(m, x, DEFAULT_OBJECTIVE, 0.3)["dadv"], -0.3, {"image_discriminator"}),
    "dins": (lambda m, x: dg.compute_dg_losses(m, x, DEFAULT_OBJECTIVE, 0.3)["dins"], -0.3, {"instance_discriminator"}),
    "cst": (lambda m, x: dg.compute_dg_losses(m, x, DEFAULT_OBJECTIVE, 0.3)["cst"], 0.03, set()),
    "erc": (
        lambda m, x: dg.compute_dg_losses(m, x, DEFAULT_OBJECTIVE, 0.3)["erc"],
        -0.3,
        {"erc_classifiers.0", "erc_classifiers.2"},
    ),
    "cel own": (
        lambda m, x: dg.compute_cel_own_loss(m.cel_classifiers, x),
        0,
        {"cel_classifiers.0", "cel_classifiers.2"},
    ),
    "cel cross": (lambda m, x: dg.compute_cel_cross_loss(m.cel_classifiers, x), 1, set()),
}


@every_script
@pytest.mark.parametrize("term", TERMS)
def test_gradient_recipients_and_signs(script, term):
    loss, factor, heads = TERMS[term]
    model = build_small_model(script)
    sample = extract_sample(make_trainer(model), make_batch([0, 2]))[1]
    loss(model, sample).backward()
    reached = get_part_names(name for name, p in model.named_parameters() if p.grad is not None and p.grad.any())
    assert reached == heads | ({"detector"} if factor else set())

    # Finite differences give the true slope, which no GRL can reverse.
    model.double().zero_grad()
    features = [x.detach().double().requires_grad_() for x in sample[:2]]
    sample = dg.Sample(*features, *sample[2:])
    loss(model, sample).backward()
    for tensors, expected in [(features, factor), ([p for p in model.parameters() if p.grad is not None], 1)]:
        if tensors := [x for x in tensors if x.grad is not None]:
            before, norm = loss(model, sample).item(), sum(x.grad.square().sum().item() for x in tensors)
            for x in tensors:
                x.data += 1e-6 * x.grad
            assert norm / ((loss(model, sample).item() - before) / 1e-6) == approx(expected, rel=1e-2)


@every_script
@pytest.mark.parametrize("term", dg.TERMS)
def test_as_written_gradients_match_equations(script, term):
    """Written again from the paper, with no GRL. Eq. 25 has the heads and the features pull in opposite directions."""
    model = build_small_model(script, as_written=True)
    features = model.extract(*make_batch([0, 2])[:2])
    features = features._replace(image_map=5 * features.image_map.detach(), instances=features.instances.detach())
    model.extract = lambda *_: features
    trainer = make_trainer(model)
    assert trainer.objective.as_written
    sample = extract_sample(trainer, make_batch([0, 2]))[1]
    assert (sample.instances[0, 0] == features.instances).all(1).any()  # the heads see raw features
    points, instances = (x.clone().requires_grad_() for x in sample[:2])
    sample = sample._replace(points=points, instances=instances)
    s, t, entropy = model.image_discriminator, model.instance_discriminator, dg.compute_cross_entropy
    domains = sample.domains[:, None]

    def class_loss(heads, x, pairs):
        return torch.stack([entropy(heads[domain](x[image]), sample.labels[image]) for image, domain in pairs]).mean()

    same_domain, foreign = [(0, 0), (1, 2)], [(0, 1), (0, 2), (1, 0), (1, 1)]
    consistency = (t(instances).softmax(-1).mean(1) - s(points).softmax(-1).mean(1)).norm(dim=-1).mean()
    adversarial = {
        "dadv": entropy(s(points), domains),
        "dins": entropy(t(instances), domains),
        "erc": class_loss(model.erc_classifiers, instances, same_domain),
    }
    descents = {name: (-loss, loss) for name, loss in adversarial.items()}  # what the features and the heads descend
    descents["cst"] = consistency, 0 * consistency
    descents["cel"] = (
        class_loss(model.cel_classifiers, instances, foreign),
        class_loss(model.cel_classifiers, instances, same_domain),
    )
    actual = dg.compute_weighted_losses(model, sample, AS_WRITTEN, AS_WRITTEN.get_grl_scale(0))[term]
    for loss, inputs in zip(descents[term], [[points, instances], dg.get_head_parameters(model)], strict=True):
        got, expected = (
            torch.autograd.grad(x, inputs, retain_graph=True, materialize_grads=True) for x in (actual, loss / 4)
        )
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("middle", [nn.ReLU, nn.GELU, lambda: nn.LayerNorm(5)], ids=["relu", "gelu", "norm"])
def test_apply_heads_matches_separate_calls(middle):
    torch.manual_seed(0)
    heads = [nn.Sequential(nn.Linear(4, 5), middle(), nn.Linear(5, 3)) for _ in range(3)]
    x = torch.rand(3, 7, 4, requires_grad=True)
    indices = torch.tensor([2, 0, 2])
    alone = torch.stack([heads[index](rows) for index, rows in zip(indices, x, strict=True)])
    torch.testing.assert_close(dg.apply_heads(heads, x, indices), alone)
    dg.apply_heads(heads, x, indices, frozen=True).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(alone.sum(), x)[0])
    assert all(p.grad is None for head in heads for p in head.parameters())


def test_sample_is_balanced_normalised_and_excludes_padding():
    labels = torch.tensor([0] * 860 + [1] * 100 + [2] * 40 + [-1] * 500 + [0] * 7)
    instances = torch.nn.functional.one_hot(labels + 1).float() * 1e6
    image_map = torch.zeros(3, 2, 8, 8)
    image_map[:, 0], image_map[0, 1, 4:], image_map[2, 1, :, 2:] = 1, 5, 5  # channel 1 is larger in the padding
    features = dg.Features({}, image_map, [(0.5, 1), (1, 1), (1, 0.25)], instances, labels, [1500, 0, 7])
    for seed in range(5):
        sample = dg.sample(features, [5, 6, 7], 2, dg.draw_offsets(torch.Generator().manual_seed(seed)))
        assert sample.domains.tolist() == [5, 7]
        assert sample.labels[0].bincount().tolist() == approx([64 / 3] * 3, abs=1) and not sample.labels[1].any()
        assert torch.equal(sample.instances.argmax(-1) - 1, sample.labels) and sample.instances.abs().max() < 2
        assert not sample.points.argmax(-1).any() and sample.points.mean(-1).abs().max() < 1e-6


def test_sample_limits_rare_class_repeats():
    labels = torch.tensor([0] * 200 + [1] * 100 + [2])
    features = dg.Features({}, torch.rand(1, 2, 4, 4), [(1, 1)], torch.rand(301, 2), labels, [301])
    draws = [(labels[dg.sample_instance_indices(features, 2, offset / 10)] == 2).sum().item() for offset in range(10)]
    assert max(draws) == 1 and sum(draws) >= 9


def test_sample_covers_large_map():
    cells = torch.arange(64 * 64.0).view(1, 1, 64, 64)
    features = dg.Features({}, cells, [(1, 1)], torch.rand(1, 2), torch.tensor([0]), [1])
    generator = torch.Generator().manual_seed(0)
    drawn = [dg.sample(features, [0], 1, dg.draw_offsets(generator), normalise=False).points for _ in range(150)]
    assert len(torch.cat(drawn).unique()) == 64 * 64


# Fig. 2, as a linear toy


class Toy(nn.Module):
    """Features W x of an object x = (cause, cue, 1), and a linear classifier on them."""

    num_classes = 1

    def __init__(self):
        super().__init__()
        self.detector = nn.Sequential(nn.Linear(3, 6, bias=False), nn.Linear(6, 2))
        self.image_discriminator, self.instance_discriminator = nn.Linear(6, 2), nn.Linear(6, 2)
        self.erc_classifiers = nn.ModuleList(nn.Linear(6, 2) for _ in range(2))
        self.cel_classifiers = nn.ModuleList(nn.Linear(6, 2) for _ in range(2))

    def compute_losses(self, x, labels, alphas):
        features = self.detector[0](x)
        detection = {"class": dg.compute_cross_entropy(self.detector[1](features), labels)}
        normalised = nn.functional.layer_norm(features, [6])
        sample = dg.Sample(normalised, normalised, labels, torch.tensor([0, 1]))
        return detection | dg.compute_weighted_losses(self, sample, dg.Objective(alphas, reversal=1), 1)


@pytest.mark.parametrize(
    ("cue_means", "alphas"),
    [
        ([[-1, -1], [1, 1]], {"dadv": 0.5, "dins": 0.5, "cst": 0.5}),  # covariate shift: the cue gives the domain
        ([[-2, 2], [1, -1]], {"cel": 3.0}),  # concept shift: it gives the class, the other way round in each domain
    ],
    ids=["covariate", "concept"],
)
def test_terms_remove_spurious_feature(cue_means, alphas):
    """The cause is alike in both domains, so a W that makes the features alike in both has no weight on the cue."""

    def measure_cue_weight(alphas):
        torch.manual_seed(0)
        toy = Toy()
        heads = [{"params": dg.get_head_parameters(toy), "lr": 0.05, "weight_decay": 1.0}]
        optimizer = torch.optim.AdamW(
            [{"params": toy.detector.parameters()}, *heads], 0.01, (0.5, 0.99), weight_decay=0
        )
        for _ in range(400):
            labels = torch.randint(2, (2, 128))
            cause = 2 * labels - 1 + 0.7 * torch.randn(2, 128)
            cue = torch.tensor(cue_means).gather(1, labels) + 0.3 * torch.randn(2, 128)
            x = torch.stack([cause, cue, torch.ones(2, 128)], dim=-1)
            optimizer.zero_grad()
            dg.sum_losses(toy.compute_losses(x, labels, alphas)).backward()
            optimizer.step()
        weights = toy.detector[0].weight
        on_cause, on_cue, _ = (weights - weights.mean(0)).norm(dim=0).tolist()
        return on_cue / on_cause

    assert measure_cue_weight(alphas) < 0.15 < 0.3 < measure_cue_weight({})


# Eq. 24 in anyone's training loop


@every_script
def test_model_losses_match_trainer(script, monkeypatch):
    monkeypatch.setattr(dg, "draw_offsets", lambda *_: torch.full([3], 0.5))
    options = {"alphas": (0.5, 0.4, 0.3, 2, 3), "reversal": 0.7}
    model, batch = build_small_model(script, **options), make_batch()
    torch.manual_seed(0)
    losses = model(*add_domains(batch), progress=0.1)
    sum(losses.values()).backward()
    expected = copy_gradients(model)
    model.zero_grad()

    trainer = make_trainer(model)  # which follows the model
    trainer.update = torch.Tensor.backward
    torch.manual_seed(0)
    values = trainer.step(batch)
    weights = dict(zip(dg.TERMS, options["alphas"], strict=True))
    assert set(dg.TERMS) < losses.keys()
    for name, loss in losses.items():
        assert loss.item() == approx(weights.get(name, 1) * values[name].item(), rel=1e-5)
    torch.testing.assert_close(copy_gradients(model), expected)


def test_trainer_inherits_model_settings():
    baseline = build_small_model(dg_fcos, method="baseline")
    assert not make_trainer(baseline).alphas and list(make_trainer(baseline, method="cca").alphas) == ["erc", "cel"]
    assert [make_trainer(build_small_model(dg_yolov3), reversal=scale).objective.reversal for scale in (None, 0)] == [
        0.1,
        0,
    ]


@pytest.mark.parametrize("schedule", ["fused", "alternating"])
@pytest.mark.parametrize("term", ["dadv", "dins", "erc"])
def test_trainer_reverses_feature_gradient(term, schedule):
    model, batch = build_small_model(dg_fcos, domains=2), make_batch([0, 1])
    model.extract = lambda *args: dg_fcos.DGFCOS.extract(model, *args)._replace(losses={"none": torch.zeros(())})
    trainer = make_trainer(model, alphas=[float(name == term) for name in dg.TERMS], schedule=schedule, reversal=0.5)
    trainer.steps = 2
    dg.compute_dg_losses(model, extract_sample(trainer, batch)[1], DEFAULT_OBJECTIVE, -1)[term].backward()
    unreversed = flatten_state(copy_gradients(model.detector))
    model.zero_grad()
    trainer.update = lambda loss, inner=False: loss.requires_grad and loss.backward()
    step_on_rows(trainer, batch)
    expected = -0.5 * math.tanh(1) * unreversed
    assert (flatten_state(copy_gradients(model.detector)) - expected).norm() < 1e-3 * unreversed.norm()


@every_script
def test_custom_loop_with_autocast_and_accumulation(script):
    model, batches = (
        build_small_model(script),
        [add_domains(make_batch(domains, seed=1)) for domains in ([0, 1], [2, 0])],
    )
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def backward(index):
        torch.manual_seed(index)
        with torch.autocast("cpu", torch.bfloat16):
            losses = model(*batches[index])
        assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
        sum(losses.values()).backward()

    apart = []
    for index in range(2):
        backward(index)
        apart.append(copy_gradients(model))
        optimizer.zero_grad()
    backward(0), backward(1)
    for name, gradient in copy_gradients(model).items():
        torch.testing.assert_close(gradient, apart[0].get(name, 0) + apart[1].get(name, 0))
    before = copy_state(model)
    optimizer.step(), scheduler.step()
    moved = get_part_names(name for name, value in copy_state(model).items() if not torch.equal(value, before[name]))
    assert len(moved) == 3 + 2 * 3 and optimizer.param_groups[0]["lr"] == 5e-5


@every_script
def test_model_rejects_invalid_targets(script):
    model = build_small_model(script)
    images, targets = add_domains(make_batch([0, 1]))
    nan = torch.tensor([[1, 2, math.nan, 9]])
    changes = [{"domain": value} for value in (None, 3, -1, 0.5, "north")]
    changes += [{"labels": torch.tensor([0])}, {"labels": torch.tensor([3])}, {"labels": torch.tensor([1, 1])}]
    for change in [*changes, {"boxes": nan}, {"boxes": torch.tensor([[5.0, 5, 5, 9]])}]:
        with pytest.raises(ValueError, match=r"targets\[1\]"):
            model(images, [targets[0], targets[1] | change])
    empty = {"boxes": torch.tensor([]), "labels": torch.tensor([]), "domain": torch.tensor([2]), "path": "a.png"}
    assert dg.sum_losses(model(images, [targets[0], empty])).isfinite()

    before = copy_state(model)
    for call in (lambda: model(images), lambda: model.detector(images)):
        with pytest.raises((ValueError, AssertionError), match="targets"):
            call()
    assert are_equal(before, copy_state(model))
    bytes_ = [(image * 255).byte() for image in images]
    for call in (lambda: model(bytes_, targets), lambda: model.eval()(bytes_)):
        with pytest.raises(ValueError, match="uint8"):
            call()


def test_trainer_rejects_invalid_settings():
    model = build_small_model(dg_fcos)
    for options in ({"optimizer": "adam"}, {"schedule": "alternate"}, {"method": "DG"}, {"precision": "bf16"}):
        with pytest.raises(dg.InputError, match="must be one of"):
            make_trainer(model, **options)
    with pytest.raises(dg.InputError, match="must be one of"):
        build_small_model(dg_fcos, method="bbb")(*add_domains(make_batch()))
    with pytest.raises(dg.InputError, match="lacks the DG heads"):
        dg.Trainer(model, torch.optim.SGD(model.detector.parameters(), 0.1), 10)


def test_two_processes_keep_equal_weights(tmp_path):
    program = """
import gc, torch, torch.distributed as dist, dg_common as dg
from test_dg import MODELS, build_small_model, make_batch
dg.choose_device("cpu")
rank = dist.get_rank()
def gather_values(module):
    own = torch.cat([x.flatten() for x in module.state_dict().values() if x.is_floating_point()])
    both = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(both, own)
    return both
for script in MODELS:
    model = build_small_model(script, seed=rank)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(2):  # each batch lacks a domain, and both lack the third
        images, targets, _ = make_batch([0, 0], seed=rank)
        optimizer.zero_grad()
        sum(parallel(images, [target | {"domain": rank} for target in targets]).values()).backward()
        optimizer.step()
    assert torch.equal(*gather_values(torch.nn.ParameterList(model.parameters())))

    model = build_small_model(script, seed=rank)
    trainer = dg.Trainer(model, dg.make_optimizer(model, "adamw", 1e-3, 0), 10, precision="float32")
    trainer.step(make_batch([rank, rank], seed=rank))
    norm = dg.get_batch_norms(model)[0]
    own = gather_values(norm)
    trainer.trained_detector()
    assert torch.equal(*gather_values(model)) and not torch.equal(*own)
    assert torch.allclose(gather_values(norm)[0], (own[0] + own[1]) / 2)
del parallel  # it would keep Gloo's threads alive, and they can abort an interpreter that is exiting
gc.collect()
dist.destroy_process_group()
"""
    run_two_processes(write_file(tmp_path / "loop.py", program))


# Algorithm 1


@every_script
def test_fused_gradient_equals_alternating_sum(script):
    model, results = build_small_model(script), []
    for schedule in ("fused", "alternating"):
        model.zero_grad()
        trainer = make_trainer(model, schedule=schedule, alphas=(0.5, 0.4, 0.3, 2, 3), reversal=1)
        trainer.update = lambda loss, inner=False: loss.backward()  # so that all gradients are at the same parameters
        results.append((step_on_rows(trainer, make_batch([0, 1, 2, 0, 1, 2])), copy_gradients(model)))
    (fused_values, fused), (values, separate) = results
    torch.testing.assert_close(fused_values, values)
    for name, gradient in fused.items():
        assert (gradient - separate[name]).norm() <= 1e-3 * gradient.norm() + 1e-5, name


@every_script
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_inner_updates_keep_frozen_parts_identical(script, optimizer):
    model = build_small_model(script)
    trainer = make_trainer(model, optimizer, schedule="alternating", alphas=(1, 1, 1, 1, 1))
    trainer.step(make_batch(), iterate_inner_batches())  # now there is momentum that could leak
    update, changed, before = trainer.update, [], copy_state(model)

    def record_update(loss, inner=False):
        update(loss, inner)
        after = copy_state(model)
        changed.append([name for name in after if not torch.equal(before[name], after[name])])
        before.update(after)

    trainer.update = record_update
    trainer.step(make_batch(), iterate_inner_batches())
    expected = [{"detector", "image_discriminator", "instance_discriminator"}]
    for domain in range(3):
        expected += [{f"cel_classifiers.{domain}"}, {"detector", f"erc_classifiers.{domain}"}, {"detector"}]
    assert [get_part_names(names) for names in changed] == expected
    beta_gamma_or_statistics = re.compile(r"detector\.head|box_predictor|rpn|\.output|running_")
    assert not [name for names in changed[1:] for name in names if beta_gamma_or_statistics.search(name)]


@every_script
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_neutral_inner_updates_match_baseline(script, optimizer):
    def train(**options):
        trainer = make_trainer(build_small_model(script), optimizer, **options)
        for seed in range(2):
            trainer.step(make_batch(seed=seed), iterate_inner_batches())
        return copy_state(trainer.model.detector)

    alternating = train(schedule="alternating", reversal=0, alphas=(1, 1, 1, 1, 1e-30))
    torch.testing.assert_close(alternating, train(method="baseline"), rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_inner_update_displacement(name):
    def measure_displacement(inner):
        weight = nn.Parameter(torch.zeros(1, dtype=torch.float64))
        optimizer = torch.optim.SGD([weight], 0.1, 0.9) if name == "sgd" else torch.optim.Adam([weight], 0.1)
        for step in range(700):
            weight.grad = torch.full_like(weight, 3.0 * (-1) ** step + (0.01 if step == 500 and inner is False else 0))
            optimizer.step()
            if step == 500 and inner:
                weight.grad = torch.full_like(weight, 0.01)
                dg.step_without_momentum(optimizer, {weight})
        return weight.item()

    assert measure_displacement(inner=True) - measure_displacement(None) == approx(
        measure_displacement(inner=False) - measure_displacement(None), rel=0.02
    )


@pytest.mark.parametrize("schedule", ["fused", "alternating"])
def test_alpha_5_weights_only_feature_gradient(schedule):
    def gradient(alpha):
        model = build_small_model(dg_fcos)
        model.extract = lambda *given: dg_fcos.DGFCOS.extract(model, *given)._replace(losses={"none": torch.zeros(())})
        trainer = make_trainer(model, "sgd", alphas=(0, 0, 0, 0, alpha), schedule=schedule)
        trainer.update = lambda loss, inner=False: loss.requires_grad and loss.backward()
        trainer.step(make_batch(), iterate_inner_batches())
        return flatten_state(copy_gradients(model.cel_classifiers)), flatten_state(
            copy_gradients(model.detector)
        ).norm().item()

    (heads, features), (small_heads, small_features) = gradient(1), gradient(1e-4)
    torch.testing.assert_close(small_heads, heads)
    assert heads.any() and small_features == approx(1e-4 * features, rel=1e-3)


def test_learning_rate_schedule():
    trainer, rates = make_trainer(build_small_model(dg_yolov3), lr=1e-3, steps=100), []
    for trainer.steps in (0, 4, 50, 100):
        trainer.step(make_batch())
        rates.append([group["lr"] for group in trainer.optimizer.param_groups])
    expected = np.array([0.1, 0.5 * (1 + math.cos(0.04 * math.pi)) / 2, 0.5, 0])[:, None] * [1e-3, 1e-3, 4e-3, 4e-3]
    assert np.array(rates) == approx(expected)


def test_as_written_heads_learn_at_the_detectors_rate():
    optimizer = dg.make_optimizer(build_small_model(dg_fcos, as_written=True), "adamw", 1e-4, 0)
    assert {group["lr"] for group in optimizer.param_groups} == {1e-4}


def test_gradients_are_clipped_separately():
    model = build_small_model(dg_yolov3)
    trainer = dg.Trainer(model, torch.optim.SGD(model.parameters(), 1), 10)
    parameters = model.detector.scales[0].output.bias, model.image_discriminator[0].bias
    before = [p.detach().clone() for p in parameters]
    trainer.update(1000 * parameters[0].sum() + parameters[1][0])
    assert [(p - old).norm().item() for p, old in zip(parameters, before, strict=True)] == approx([10, 1], rel=1e-4)


@every_script
def test_absent_domain_gets_zero_gradient(script):
    model = build_small_model(script)
    dg.sum_losses(model(*add_domains(make_batch([0, 2])))).backward()
    reached = get_part_names(name for name, gradient in copy_gradients(model).items() if gradient.any())
    assert {name for name in reached if "." in name} == {f"{h}_classifiers.{d}" for h in ("erc", "cel") for d in (0, 2)}
    assert all(p.grad is not None for p in model.parameters())  # the set of gradients is the same in every step


@every_script
def test_dg_differs_from_baseline_only_by_gradients(script):
    def train(**options):
        trainer = make_trainer(build_small_model(script), **options)
        for seed in range(2):
            values = trainer.step(make_batch(seed=seed))
        return copy_state(trainer.model.detector), values.keys() & set(dg.TERMS)

    baseline, terms = train(method="baseline")
    assert not terms and are_equal(baseline, train(alphas=(0, 0, 0, 0, 0))[0])
    assert are_equal(baseline, train(alphas=(1, 1, 1, 1, 0), reversal=0)[0])  # the heads train, but nothing flows back
    for method, expected in [("bba", {"dadv", "dins", "cst"}), ("cca", {"erc", "cel"})]:
        weights, terms = train(method=method)
        assert terms == expected and not are_equal(baseline, weights)


@every_script
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_auto_alphas_reach_target_shares(script, precision):
    trainer = make_trainer(build_small_model(script), alphas="auto", precision=precision)
    trainer.steps, trainer.scaler = 0, torch.amp.GradScaler("cpu", 128.0, enabled=precision == "float16")
    trainer.balance_alphas(*trainer.move_batch(make_batch()))
    losses, sample = extract_sample(trainer, make_batch())
    assert all(p.grad is None for p in trainer.model.parameters())
    terms = dg.compute_dg_losses(trainer.model, sample, trainer.objective, trainer.objective.get_grl_scale(1))

    def measure_gradient(loss):
        return torch.autograd.grad(128 * loss, sample.image_map, retain_graph=True)[0].float().norm().item()

    for term, share in dg.AUTO_SHARES.items():
        expected = min(
            share * measure_gradient(sum(losses.values())) / measure_gradient(terms[term]), dg.MAX_AUTO_ALPHA
        )
        assert trainer.alphas[term].item() == approx(expected, rel=1e-3)


@pytest.mark.parametrize("options", [{"reversal": 0}, {"method": "cca", "schedule": "alternating"}], ids=str)
def test_auto_alphas_stay_finite_without_gradient(options):
    trainer = make_trainer(build_small_model(dg_fcos), alphas="auto", **options)
    trainer.model.detector.backbone.requires_grad_("reversal" in options)
    trainer.steps = 0
    values = trainer.step(make_batch(), iterate_inner_batches())
    assert values["erc_alpha"].item() == approx(dg.ALPHAS[3]) and 0 < values["cel_alpha"] < 1


@every_script
def test_discriminators_learn_without_reversal(script):
    batches = load_batches(load_splits("demo"), 100, batch_size=3, image_size=64)
    torch.manual_seed(0)
    trainer = make_trainer(
        MODELS[script](script.build_detector(3, "small", 64, "none"), 3), lr=4e-3, steps=150, reversal=0
    )
    trainer.model.detector.backbone.requires_grad_(False)  # only the heads are on trial, and this is quicker
    log = [trainer.step(batch) for batch in batches][-20:]
    image, instance = (np.mean([values[f"{kind}_accuracy"] for values in log]) for kind in ("image", "instance"))
    assert image > 2 / 3 and instance > 0.45  # of single points and instances; chance is 1/3


@every_script
@pytest.mark.parametrize("boxes", [(0,), (1,), (0, 1, 9)], ids=str)
def test_step_accepts_any_batch(script, boxes):
    trainer = make_trainer(build_small_model(script, domains=18))
    for domains in ([17], [3, 11, 3]):
        values = trainer.step(make_batch(domains, boxes=boxes, shapes=[(64, 64), (70, 131), (150, 61)]))
        assert set(dg.TERMS) <= values.keys() and all(value.isfinite() for value in values.values())
    assert all(p.isfinite().all() for p in trainer.model.parameters())


@every_script
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_losses_are_float32(script, precision):
    batch = make_batch([0, 1])
    exact, mixed = (
        make_trainer(build_small_model(script), precision=name).step(batch) for name in ("float32", precision)
    )
    for name in exact.keys() - {"image_accuracy", "instance_accuracy"}:
        assert mixed[name].dtype == torch.float32 and mixed[name].item() == approx(exact[name].item(), 0.1, 0.08)


@every_script
def test_step_reads_nothing_from_device(script, monkeypatch):
    """Meta tensors have no values, so a read-back, a data-dependent shape or a stray CPU tensor raises."""
    monkeypatch.setattr(dg_frcnn, "suppress_boxes", lambda boxes, scores, *_: scores)  # NMS is the one exception
    model = build_small_model(script).to("meta")
    trainer = dg.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), 10, precision="float32")
    (batch,) = load_batches(replace(load_splits("demo"), classes=["disc", "square"]), 1)
    assert all(value.is_meta for value in trainer.step(batch).values())


@every_script
def test_compiled_step_matches_eager_without_recompiling(script, monkeypatch):
    graphs, original_compile = [], torch.compile

    def compile_counting(function, mode, dynamic):
        def backend(graph, _):
            graphs.append(graph)
            return graph

        return original_compile(function, backend=backend, dynamic=dynamic, fullgraph=script is not dg_frcnn)

    monkeypatch.setattr(torch, "compile", compile_counting)
    torch.compiler.reset()
    batches, results = load_batches(load_splits("demo"), 3, image_size=64), []
    for compile in (False, True):
        torch.manual_seed(0)
        trainer = make_trainer(MODELS[script](script.build_detector(3, "small", 64, "none"), 3), compile=compile)
        results.append([(trainer.step(batch), len(graphs)) for batch in batches])
    eager, compiled = ([values for values, _ in steps] for steps in results)
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-3)
    assert results[1][0][1] == results[1][-1][1] > 0


# The detectors


def count_parameters(module):
    return sum(p.numel() for p in module.parameters())


@every_script
def test_detector_overfits_six_images(script):
    splits = load_splits("demo")
    splits.train = splits.train[::68]
    (batch,) = load_batches(splits, 1, batch_size=6, image_size=64)
    model = MODELS[script](script.build_detector(3, "small", 64, "none"), 3)
    steps = 150 if script is dg_yolov3 else 60
    trainer = make_trainer(model, lr=4e-3 if script is dg_yolov3 else 2e-3, steps=steps)
    for _ in range(steps):
        trainer.step(batch)
    with torch.no_grad():
        results = model.eval()(list(batch.images / 255))
    detections = concatenate_boxes([(result["labels"] - 1, result["boxes"], result["scores"]) for result in results])
    truth = concatenate_boxes(
        [(target["labels"] - 1, target["boxes"], 0 * target["labels"]) for target in batch.targets]
    )
    assert (
        compute_metrics(Matches(GroundTruth(truth, ["a"] * 6, splits.classes), detections), CountingRule())["map50"]
        > 0.9
    )


@every_script
def test_instance_labels_and_padding(script):
    targets = [{"boxes": torch.tensor([[8.0, 8, 40, 30]]), "labels": torch.tensor([label])} for label in (2, 1)]
    features = build_small_model(script).extract([torch.rand(3, 64, 64), torch.rand(3, 32, 64)], targets)
    first, second = (set(labels.tolist()) for labels in features.labels.split(features.counts))
    assert (
        first - {dg.IGNORED} == {0, 2}
        and second - {dg.IGNORED} == {0, 1}
        and (dg.IGNORED in first | second or script is dg_frcnn)
    )
    assert features.extents[0][0] != features.extents[1][0] or features.extents[0][1] != features.extents[1][1]


@every_script
def test_parameter_counts_match_paper(script):
    with torch.device("meta"):
        for size in ("small", "full"):
            resnet = torchvision.models.get_model("resnet50" if size == "full" else "resnet18").state_dict()
            model = MODELS[script](
                script.build_detector(1, size, weights="none" if script is dg_yolov3 else resnet), 18
            )
            assert count_parameters(model) < 1.05 * count_parameters(model.detector)
    assert round(count_parameters(model.detector) / 1e6, 1) == {dg_fcos: 32.1, dg_frcnn: 41.3, dg_yolov3: 61.5}[script]


def test_small_fcos_has_local_receptive_field():
    detector = dg_fcos.build_detector(1, "small", 64, "none").eval()
    field = torch.rand(1, 3, 64, 512)
    emptier = field.clone()
    emptier[..., 384:] = 0
    a, b = (detector.head(list(detector.backbone(x).values()))["cls_logits"][0, :8] for x in (field, emptier))
    torch.testing.assert_close(a, b)


def test_frcnn_strides_ignore_first_image():
    detector = dg_frcnn.build_detector(1, "small", 64, "none").eval()
    detector([torch.rand(3, 36, 128)])
    assert detector.roi_heads.box_roi_pool.scales == [1 / 8, 1 / 16]


def test_yolov3_parameter_counts():
    with torch.device("meta"):
        detectors = [dg_yolov3.build_detector(classes, weights="none") for classes in (80, 8, 1)]
    assert [count_parameters(detector) for detector in detectors] == [61_949_149, 61_561_429, 61_523_734]
    assert count_parameters(detectors[0].backbone) == 40_584_928
    statistics = sum(b.numel() for name, b in detectors[0].named_buffers() if "running" in name)
    assert 20 + 4 * (count_parameters(detectors[0]) + statistics) == 248_007_048  # yolov3.weights


TORCHVISION_LOSSES = {
    dg_fcos: {"class": "classification", "box": "bbox_regression", "centerness": "bbox_ctrness"},
    dg_frcnn: {
        "objectness": "loss_objectness",
        "proposal": "loss_rpn_box_reg",
        "class": "loss_classifier",
        "box": "loss_box_reg",
    },
}


@pytest.mark.parametrize("script", TORCHVISION_LOSSES, ids=lambda script: script.__name__)
def test_losses_match_torchvision(script):
    model = build_small_model(script).train()
    if script is dg_frcnn:  # both then sample every candidate, whatever their random numbers
        model.detector.rpn.fg_bg_sampler.batch_size_per_image = 10**5
        model.detector.roi_heads.fg_bg_sampler.batch_size_per_image = 10**5
    images, targets, _ = make_batch(boxes=(3, 0, 1), shapes=[(64, 64), (70, 131)])
    actual, reference = model.extract(images, targets).losses, model.detector(images, targets)
    expected = {name: reference[other].item() for name, other in TORCHVISION_LOSSES[script].items()}
    assert {name: loss.item() for name, loss in actual.items()} == approx(expected, rel=1e-3)


@pytest.mark.parametrize("script", TORCHVISION_LOSSES, ids=lambda script: script.__name__)
def test_batched_detection_matches_torchvision(script):
    model = build_small_model(script)
    for norm in dg.get_batch_norms(model):
        norm.momentum = 1
    images, targets, _ = make_batch(shapes=[(64, 64), (64, 100)])
    model.extract(images, targets)  # with statistics that fit, no two scores are equal
    detector = model.detector.eval()
    detector.score_floor = detector.score_thresh = 0.001
    for actual, reference in zip(dg.detect_in_list(detector, images), detector(images), strict=True):
        kept = (reference["labels"] > 0) & (torchvision.ops.box_area(reference["boxes"]) > 0)
        torch.testing.assert_close(actual["boxes"][:10], reference["boxes"][kept][:10], atol=0.01, rtol=0)
        torch.testing.assert_close(actual["scores"][:10], reference["scores"][kept][:10], atol=1e-4, rtol=0)


def test_frcnn_sampling_respects_the_positive_fraction():
    matches = torch.tensor([[3] * 50 + [-1] * 50 + [-2] * 20, [3] * 2 + [-1] * 118, [3] + [-1] * 4 + [-2] * 115])
    indices, sampled = dg_frcnn.sample_matches(
        matches, SimpleNamespace(batch_size_per_image=16, positive_fraction=0.25)
    )
    assert [Counter(row) for row in sampled.tolist()] == [{3: 4, -1: 12}, {3: 2, -1: 14}, {3: 1, -1: 4, -2: 11}]
    assert len(indices[0].unique()) == 16


def test_frcnn_pooling_matches_torchvision():
    pool = dg_frcnn.build_detector(1, "full", 64, "none").roi_heads.box_roi_pool
    levels = [torch.rand(2, 3, 640 // stride, 960 // stride) for stride in (4, 8, 16, 32)]
    corners = torch.rand(2, 60, 2) * torch.tensor([960, 640]) - 100
    rois = dg.clip_boxes(
        torch.cat([corners, corners + torch.logspace(0, 3.1, 60)[:, None]], -1), torch.tensor([640, 960])
    )
    expected = pool(dict(zip("0123", levels, strict=True)), list(rois), [(640, 960)])
    torch.testing.assert_close(dg_frcnn.pool_rois(levels, rois, pool), expected, atol=1e-4, rtol=0)


@every_script
@pytest.mark.parametrize("box", [[10.5, 4, 14, 60], [9, 9, 11, 11], [1, 61, 63, 63.5], [0.1, 0, 0.6, 64]], ids=str)
def test_thin_box_gets_a_positive(script, box):
    target = {"boxes": torch.tensor([box], dtype=torch.float32), "labels": torch.tensor([2])}
    features = build_small_model(script).extract([torch.rand(3, 64, 64)], [target])
    assert (features.labels == 2).any()
    assert all(loss.isfinite() for loss in features.losses.values())


def test_fcos_box_inside_a_smaller_ones_area_gets_a_positive():
    target = {"boxes": torch.tensor([[8.0, 8, 56, 56], [10, 10, 54, 54]]), "labels": torch.tensor([1, 2])}
    assert {1, 2} <= set(build_small_model(dg_fcos).extract([torch.rand(3, 64, 64)], [target]).labels.tolist())


@pytest.mark.parametrize("shape", [(608, 1216), (160, 288), (1024, 1024)], ids=str)
def test_fcos_assignment_matches_torchvision(shape):
    torch.manual_seed(0)
    strides = [8, 16, 32, 64, 128]
    maps = [torch.zeros(1, 1, math.ceil(shape[0] / stride), math.ceil(shape[1] / stride)) for stride in strides]
    batch = torchvision.models.detection.image_list.ImageList(torch.zeros(1, 3, *shape), [shape])
    anchors = dg_fcos.AnchorGenerator([(s,) for s in strides], [(1.0,)] * 5)(batch, maps)
    centres, sizes = torch.rand(60, 2) * torch.tensor(shape[::-1]), torch.logspace(1, 3.3, 60)[:, None].repeat(1, 2)
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
    stock = SimpleNamespace(center_sampling_radius=1.5, head=SimpleNamespace(compute_loss=lambda *args: args[-1][0]))
    expected = dg_fcos.FCOS.compute_loss(stock, [{"boxes": boxes}], {}, anchors, [m.numel() for m in maps])
    actual = dg_fcos.assign_targets(pad_boxes(boxes, [1] * 60, shape), dg_fcos.build_grids(batch.tensors, maps))[0]
    differing = actual[actual != expected.masked_fill(expected < 0, 62)]
    assert sorted(differing.tolist()) == sorted(set(range(60)) - set(expected.tolist()))  # one fallback each
    assert (expected >= 0).sum() > 100


@every_script
def test_other_class_count_replaces_only_class_layers(script):
    source = script.build_detector(5, "small", 64, "none").state_dict()
    actual = script.build_detector(2, "small", 64, source).state_dict()
    fresh = [name for name in actual if not torch.equal(actual[name], source[name])]
    assert fresh and all(re.search("cls_logits|box_predictor|output", name) for name in fresh)
    assert are_equal(script.build_detector(5, "small", 64, source).state_dict(), source)
    with pytest.raises(dg.InputError, match="does not fit this network"):
        script.build_detector(2, "small", 64, torchvision.models.resnet34().state_dict())


def test_resnet_weights_fill_and_freeze_backbone():
    resnet = torchvision.models.resnet18()
    resnet(torch.rand(2, 3, 32, 32))  # moves the statistics
    body = dg_fcos.build_detector(1, "small", 64, resnet.state_dict()).backbone.body
    x = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(body.train()(x)["1"], nn.Sequential(*list(resnet.children())[:7]).eval()(x))
    assert {name[:6] for name, p in body.named_parameters() if p.requires_grad} == {"layer2", "layer3"}


def test_coco_weights_match_torchvision_features(monkeypatch):
    stock = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=91).eval()
    stock.backbone.body.bn1.running_var.fill_(1e-5)
    for module in stock.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = 1e-30
    old_names = re.compile(r"(?<=_blocks\.\d)\.0|(?<=head\.conv)\.0\.0")  # as in the published file
    published = {old_names.sub("", name): value.clone() for name, value in stock.state_dict().items() if value.ndim}
    assert {"backbone.fpn.inner_blocks.0.weight", "rpn.head.conv.bias"} < published.keys()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    x = torch.rand(1, 3, 64, 64)
    actual, reference = (model.backbone(x)["0"] for model in (dg_frcnn.build_detector(8, weights="coco"), stock))
    assert (actual - reference).norm() < 1e-4 * reference.norm()


def serialise_darknet(detector, backbone_only=False):
    """Writes the layers in the order in which they run, as Darknet does."""
    order = []
    for module in (detector.backbone if backbone_only else detector).modules():
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
            module.register_forward_hook(lambda module, *_: order.append(module))
    detector.train().run_network(torch.rand(2, 3, 64, 64), torch.full([2, 2], 64))
    tensors = []
    for layer in order:
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
            tensors[-1:-1] = [layer.bias, layer.weight, layer.running_mean, layer.running_var]
        else:
            tensors += [layer.weight] if layer.bias is None else [layer.bias, layer.weight]
    return struct.pack("<iiiq", 0, 2, 0, 0) + b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)


def test_read_darknet_files(tmp_path):
    def find_differences(content, classes):
        (tmp_path / "net.weights").write_bytes(content)
        actual = dg_yolov3.build_detector(classes, "small", 64, str(tmp_path / "net.weights")).state_dict()
        return {name for name, x in source.state_dict().items() if x.ndim and not torch.equal(x, actual[name])}

    source = dg_yolov3.build_detector(80, "small", 64, "none")
    whole = serialise_darknet(source)
    assert not find_differences(whole, 80) and not find_differences(struct.pack("<iiii", 0, 1, 0, 0) + whole[20:], 80)
    assert find_differences(whole, 1) == {f"scales.{i}.output.{kind}" for i in range(3) for kind in ("weight", "bias")}
    for content in (whole[:-4], whole + b"\0" * 4, whole[: len(whole) // 2], b"<html>moved</html>", b""):
        with pytest.raises(dg.InputError, match=r"net\.weights"):
            find_differences(content, 80)
    source = dg_yolov3.build_detector(80, "small", 64, "none")
    assert get_part_names(find_differences(serialise_darknet(source, backbone_only=True), 1)) == {"scales"}


@pytest.mark.parametrize(("content", "error"), [("<html>", "expected 5 bytes, received 6"), ("12346", "SHA-256")])
def test_darknet_download_is_verified(tmp_path, monkeypatch, content, error):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    source = write_file(tmp_path / "server/net.weights", content)
    arguments = source.as_uri(), 5, hashlib.sha256(b"12345").hexdigest()
    with pytest.raises(dg.InputError, match=error):
        dg_yolov3.download_darknet_file(*arguments)
    assert not list((tmp_path / "hub/checkpoints").iterdir())
    write_file(tmp_path / "hub/checkpoints/net.weights", content)
    write_file(source, "12345")
    assert dg_yolov3.download_darknet_file(*arguments).read_text() == "12345"


def test_yolov3_assignment_and_loss():
    output = torch.zeros(2, 4, 4, 3, 7)
    box = torch.tensor([[15.0, 5.5, 25.0, 18.5]])  # 10x13 at the centre of cell (2, 1): the first anchor exactly
    anchors = torch.tensor([[10.0, 13.0], [20.0, 26.0], [41.0, 13.0]])  # IoU 1, IoU 1/4, and over four times as wide
    no_objects = {"boxes": box[:0], "labels": torch.tensor([])}
    targets = dg.pad_targets([no_objects, {"boxes": box, "labels": torch.tensor([2])}], [(32, 32)] * 2, 2, 2)
    fits = dg_yolov3.assign_anchors(targets, anchors[None])[:, :, 0]
    losses, labels = dg_yolov3.compute_scale_losses(output, anchors, 8, targets, fits)
    assert losses.tolist() == approx([0 + 3 / 4, 96 * math.log(2), 2 * math.log(2), 2])
    output[..., 4:] = torch.tensor([-1.0, -2, 3])  # objectness, class 1, class 2: now an inverted target would show
    _, objectness, classes, _ = dg_yolov3.compute_scale_losses(output, anchors, 8, targets, fits)[0]
    softplus = nn.functional.softplus(torch.tensor([-1.0, 1, -2, -3]))
    assert objectness == approx(94 * softplus[0] + 2 * softplus[1]) and classes == approx(softplus[2:].sum())
    assert labels.nonzero().tolist() == [[1, 6]] and labels.max() == 2
    a, b = (make_batch(boxes=[9], seed=seed)[1][0]["boxes"] for seed in range(2))
    torch.testing.assert_close(1 - dg_yolov3.compute_complete_iou(a, b), torchvision.ops.complete_box_iou_loss(a, b))


def test_yolov3_loss_weights():
    model = build_small_model(dg_yolov3)
    for layer in model.detector.scales:
        nn.init.zeros_(layer.output.weight), nn.init.zeros_(layer.output.bias)
    box = torch.tensor([[30.0, 11, 50, 37]])  # in an image that is halved: the first anchor exactly, at a cell's centre
    losses = model.extract([torch.rand(3, 128, 128)], [{"boxes": box, "labels": torch.tensor([1])}]).losses
    ious = torch.tensor([1, 130 / 480, 130 / 759])  # with the three fine anchors, the only ones that fit
    assert losses["box"].item() == approx(0.15 * (1 - ious).mean().item(), rel=0.01)
    assert [losses["objectness"].item(), losses["class"].item()] == approx([3 * math.log(2), 1.5 * math.log(2)])


def test_yolov3_boxes_and_single_class_score():
    detector = dg_yolov3.build_detector(1, "small", 64, "none").eval()
    outputs = [torch.full((1, 64 // stride, 64 // stride, 3, 6), -20.0) for stride in dg_yolov3.STRIDES]
    outputs[2][0, 1, 2, 0, :5] = torch.tensor([0, 0, 0, 0, math.log(9)])  # (15, 5.5, 25, 18.5) in the letterbox
    detector.run_network = lambda *_: (None, None, outputs)
    (detections,) = detector([torch.rand(3, 160, 320)])
    assert detections["boxes"].tolist() == [[75, 27.5, 125, 92.5]] and detections["labels"].tolist() == [1]
    assert detections["scores"].item() == approx(0.9)


# Section 5, as (optimiser, rate, decay, batch size, image size, initial weights, alphas 3 and 4).
SECTION_5 = {
    (dg_frcnn, "gwhd"): ("adamw", 1e-3, 5e-4, 2, 1024, "imagenet", 0.5, 0.075),
    (dg_frcnn, "driving"): ("sgd", 2e-3, 5e-4, 2, 600, "coco", 0.5, 0.05),
    (dg_yolov3, "gwhd"): ("adamw", 1e-3, 5e-4, 8, 640, "coco", 0.5, 0.055),
    (dg_yolov3, "urpc"): ("adamw", 1e-3, 5e-4, 8, 640, "coco", 0.5, 0.05),
    (dg_yolov3, "driving"): ("sgd", 0.1, 5e-4, 8, 640, "coco", 0.8, 0.05),
    (dg_fcos, "gwhd"): ("adamw", 1e-4, 1e-4, 8, 1024, "imagenet", 0.5, 0.05),
    (dg_fcos, "driving"): ("sgd", 0.01, 1e-4, 8, 600, "imagenet", 0.5, 0.05),
}
REDUCED_RATES = [(dg_frcnn, "gwhd"), (dg_yolov3, "driving")]  # as docs/method.md declares


@pytest.mark.parametrize(("script", "data"), SECTION_5, ids=lambda value: getattr(value, "__name__", value))
def test_presets_match_section_5(script, data):
    optimizer, rate, *others, alpha_3, alpha_4 = SECTION_5[script, data]
    config = parse_config(script, "--data", data)
    assert config.optimizer == optimizer and config.lr == approx(rate / 10 if (script, data) in REDUCED_RATES else rate)
    assert [config.weight_decay, config.batch_size, config.image_size, config.weights] == others
    assert tuple(config.alphas) == (0.5, 0.5, alpha_3, alpha_4, 0.0001)
    assert (config.size, config.method, config.crop, config.epoch_steps, config.patience) == ("full", "dg", 0, 0, 10)


# The data sets


def write_driving_sets(root):
    """All six sets as their archives unpack, with the traps of each."""
    polygons = [
        {"label": "car", "polygon": [[10, 10], [110, 10], [40, 30]], "deleted": 0},
        {"label": "persongroup", "polygon": [[0, 0], [9, 0], [9, 9]]},
        {"label": "bus", "polygon": [[0, 0], [9, 0], [9, 9]], "deleted": 1},
        {"label": "rider", "polygon": []},
        *({"label": name, "polygon": [[0, 0], [9, 0], [9, 9]]} for name in ("polegroup", "caravan", "autorickshaw")),
    ]
    square = {"vertices": [[10, 10], [20, 10], [20, 20]], "types": "LLL"}
    curve = {"vertices": [[60, 20], [40, 20], [40, 60], [60, 60]], "types": "LLCC"}  # reaches y = 50, not 60
    box = {"x2": 29, "y1": 10, "x1": 10, "y2": 39}
    segments = [
        {"category": "pedestrian", "poly2d": [square, curve], "box2d": box, "attributes": None},
        {"category": "car", "poly2d": [square], "attributes": {"crowd": True}},
    ]
    boxes = [{"category": name, "box2d": box} for name in ("motor", "other vehicle", "traffic sign")]
    boxes.append({"category": "lane/road curb", "poly2d": [[1, 2, "L"]]})
    for split in ("train", "val"):
        names = [f"{split}{number}" for number in range(3)]
        for name in names:
            write_image(root / f"cs/leftImg8bit/{split}/ulm/{name}_leftImg8bit.png")
            write_file(root / f"gt/gtFine/{split}/ulm/{name}_gtFine_polygons.json", {"objects": polygons})
            write_image(root / f"gt/gtFine/{split}/ulm/{name}_gtFine_color.png")
            for beta in ("0.005", "0.01", "0.02"):
                write_image(root / f"leftImg8bit_foggy/{split}/ulm/{name}_leftImg8bit_foggy_beta_{beta}.png")
            for top, drive, suffix in [("IDD_Segmentation", 3, "png"), ("idd20kII", 205, "jpg")]:
                write_image(root / f"{top}/leftImg8bit/{split}/{drive}/{name}_leftImg8bit.{suffix}")
                write_file(
                    root / f"{top}/gtFine/{split}/{drive}/{name}_gtFine_polygons.json", {"objects": polygons[:drive]}
                )
            write_image(root / f"bdd100k/images/10k/{split}/{name}.jpg")
            write_image(root / f"100k/{split}/{name}.jpg")
            write_file(root / f"100k/{split}/{name}.json", {"name": name, "frames": [{"objects": boxes}]})
            write_image(root / f"rgb_anon_trainvaltest/rgb_anon/fog/{split}/GOPR/{name}.png")
            write_image(root / f"rgb_anon_trainvaltest/rgb_anon/fog/{split}_ref/GOPR/{name}.png")
        write_image(root / f"bdd100k/images/10k/{split}/tall{split}.jpg", (720, 1280))
        frames = [{"name": f"{name}.jpg", "labels": segments} for name in [*names, "lost"]]
        write_file(
            root / f"bdd100k/labels/ins_seg/polygons/ins_seg_{split}.json", [*frames, {"name": f"tall{split}.jpg"}]
        )
        write_file(root / f"bdd100k/labels/ins_seg/rles/ins_seg_{split}.json", [])
        rows = [(image, *row) for image in range(3) for row in [(26, [5, 6, 20, 30], 0), (24, [1, 1, 5, 5], 1)]]
        acdc = build_coco([f"fog/{split}/GOPR/{name}.png" for name in names], rows, {24: "person", 26: "car"})
        write_file(root / f"gt_detection/instancesonly_{split}_gt_detection.json", acdc)
        write_file(root / f"gt_detection/fog/instancesonly_fog_{split}_gt_detection.json", acdc)
    return root


def write_urpc(root):
    for originals, prefix, types in [("train2017", "type", 7), ("val2017", "val_type", 8)]:
        for name in (f"{originals}_{number}" for number in range(3)):
            write_file(root / f"URPC2019/{originals}/{name}.txt", "1 0.5 0.5 0.2 0.5\n5 0.25 0.25 0.1 0.1")
            write_image(root / f"URPC2019/{originals}/{name}.jpg", (400, 320))
            for number in range(1, types + 1):
                write_image(root / f"URPC2019/{prefix}{number}/{name}.jpg")
    (root / "URPC2019/val_type2/val2017_1.jpg").unlink()
    return root


@pytest.mark.parametrize(
    ("prefix", "domains", "sources", "target"),
    [
        ("competition", ("ULiège_1", "b", "c", "d"), ["ULiège_1", "b"], "d"),
        ("official", (0, 17, 12, 46), ["Arvalis_1", "ULiège-GxABT_1"], "Usask_1"),
    ],
)
def test_read_gwhd_releases(tmp_path, prefix, domains, sources, target):
    root = write_gwhd(tmp_path / "gwhd_2021", prefix, domains)
    with (root / f"{prefix}_train.csv").open("a") as file:
        file.write(f"\ntrain0.png,1 1 5 5,{domains[1]}\ntest0.png,1 1 5 5,{domains[1]}\nlost.png,no_box,{domains[1]}")
    data = load_splits("gwhd", str(tmp_path))
    assert data.domains == sources and [len(split) for split in data.as_dict().values()] == [6, 2, 3]
    assert list_objects(data.test[0]) == [("wheat_head", 10, 10, 40, 40), ("wheat_head", 50.5, 20, 100, 70)]
    assert datasets.count_annotations(data)["test"] == {target: {"images": 3, "boxes": {"wheat_head": 4}}}
    assert count_warnings(data) == {
        **{"boxes clipped": 7, "empty boxes dropped": 7, "missing images skipped": 1},
        **{"copies of another file": 2, "train images that are in test too, not used": 1},
    }
    held_out = load_splits("gwhd", str(root), target=sources[0])
    assert held_out.domains == sources[1:] and {record.domain for record in held_out.test} == {sources[0]}


def test_gwhd_misnamed_rows_are_corrected(tmp_path):
    write_gwhd(tmp_path)
    (domain, listed), correct = next(iter(datasets.CORRECTED_NAMES.items()))
    write_image(tmp_path / "images" / listed), write_image(tmp_path / "images" / correct)
    with (tmp_path / "competition_train.csv").open("a") as file:
        file.write(f"\n{listed},1 1 5 5,b\n{listed},2 2 9 9,{domain}")
    records = load_splits("gwhd", tmp_path).train
    assert [(record.path.name, record.domain) for record in records[-2:]] == [(listed, "b"), (correct, domain)]


@pytest.fixture(scope="module")
def driving(tmp_path_factory):
    return str(write_driving_sets(tmp_path_factory.mktemp("driving")))


CITY = [("car", 10, 10, 100, 30), ("person", 0, 0, 9, 9, "crowd")]
BDD100K = [("motorcycle", 10, 10, 30, 40), ("car", 10, 10, 30, 40, "crowd")]


@pytest.mark.parametrize(
    ("name", "images", "expected"),
    [
        ("cityscapes", 3, CITY),
        ("foggy", 3, CITY),
        ("idd", 6, CITY),
        ("acdc", 3, [("car", 5, 6, 25, 36), ("person", 1, 1, 6, 6, "crowd")]),
        ("bdd10k", 3, [("person", 10, 10, 60, 50), ("car", 10, 10, 20, 20, "crowd")]),
        ("bdd100k", 3, BDD100K),
    ],
)
def test_read_driving_boxes(driving, name, images, expected):
    data = load_splits("driving", driving, name, name)  # the Oracle
    assert [len(split) for split in data.as_dict().values()] == [images - 1, 1, images]
    assert list(list_all_objects(data).values()) == [expected] * 2 * images
    assert all("/val/" in data.get_name(record) for record in data.test)
    assert name != "foggy" or all(path.endswith("0.02.png") for path in list_all_objects(data))
    assert (
        name != "bdd10k"
        or count_warnings(data).items() >= {"missing images skipped": 2, "portrait frames skipped": 2}.items()
    )


@pytest.mark.parametrize("file", ["det_20/det_{}.json", "bdd100k_labels_images_{}.json"])
def test_read_bdd100k_single_files(tmp_path, file):
    labels = [
        {"category": name, "box2d": {"x1": 10, "y1": 10, "x2": 29, "y2": 39}}
        for name in ("motorcycle", "other vehicle")
    ]
    for split in ("train", "val"):
        for name in "abc":
            write_image(tmp_path / f"images/100k/{split}/{name}.jpg")
        write_file(
            tmp_path / "labels" / file.format(split),
            {"frames": [{"name": "a.jpg", "labels": labels}, {"name": "b.jpg"}]},
        )
    data = load_splits("driving", str(tmp_path), "bdd100k", "bdd100k")
    assert [list_objects(record) for record in data.test] == [BDD100K, []]
    assert count_warnings(data).items() >= {"images without annotation skipped": 2}.items()


def test_driving_sources_and_foggy_scenes(driving, tmp_path):
    assert load_splits("driving", driving, target="IDD").domains == ["acdc", "bdd10k", "cityscapes"]
    data = load_splits("driving", driving, "foggy,cityscapes", "bdd100k")
    assert len(data.val) == 2 and len({record.path.name[:6] for record in data.val}) == 1
    with pytest.raises(dg.InputError, match=r"acdc is not here.*rgb_anon/"):
        load_splits("driving", str(tmp_path), target="idd")


def test_read_urpc(tmp_path):
    data = load_splits("urpc", str(write_urpc(tmp_path)))
    assert data.domains == [f"type{number}" for number in range(1, 8)]
    assert list(datasets.count_annotations(data)["test"]) == [f"val_type{number}" for number in range(1, 9)]
    assert set(map(tuple, list_all_objects(data).values())) == {
        (("echinus", 40, 20, 60, 60), ("waterweeds", 20, 16, 30, 24))
    }
    assert len(data.val) == 7 and len({record.path.name for record in data.val}) == 1
    assert count_warnings(data)["missing images skipped"] == 1


def test_urpc_without_one_water_type(tmp_path):
    shutil.rmtree(write_urpc(tmp_path) / "URPC2019/type6")
    splits = load_splits("urpc", tmp_path)
    assert splits.domains == [f"type{number}" for number in (1, 2, 3, 4, 5, 7)]
    assert splits.warnings["water types without a directory, not used"] == ["type6"]


@pytest.fixture
def zenodo(tmp_path, monkeypatch):
    """A server on the loopback address. Each request pops a response: the file's bytes, or a status code."""
    archive = shutil.make_archive(tmp_path / "gwhd", "zip", write_gwhd(tmp_path / "zip/gwhd_2021").parent)
    state = SimpleNamespace(content=Path(archive).read_bytes(), responses=[], starts=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.starts.append(start := int(self.headers["Range"][6:-1]))
            state.user_agent = self.headers["User-Agent"]
            if isinstance(response := state.responses.pop(0), int):
                self.send_error(response)
                return
            self.send_response(206)
            self.send_header("Content-Length", str(len(state.content) - start))
            self.end_headers()
            self.wfile.write(response[start:])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets, "GWHD_URL", f"http://127.0.0.1:{server.server_port}/a.zip")
        monkeypatch.setattr(datasets, "GWHD_SIZE", len(state.content))
        monkeypatch.setattr(datasets, "GWHD_MD5", hashlib.md5(state.content).hexdigest())
        monkeypatch.setattr(datasets, "RETRY_DELAYS", [0])
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield state
        server.shutdown()


def test_download_verifies_retries_and_continues(zenodo, tmp_path):
    content = zenodo.content
    zenodo.responses += [content[::-1], content[:1000], 503, content[:2000], content]
    for error in ("expected the checksum", "Run again to continue"):
        with pytest.raises(dg.InputError, match=error):
            load_splits("gwhd")
        assert not (tmp_path / "dg-detection/gwhd_2021").exists()
    assert len(load_splits("gwhd").train) == len(load_splits("gwhd").train) == 5
    assert zenodo.starts == [0, 0, 1000, 1000, 2000]
    assert re.fullmatch(r"dg-detection/[\d.]+ \(\+https://\S+\)", zenodo.user_agent)


def test_download_does_not_retry_a_refusal(zenodo):
    zenodo.responses += [403, 403]
    with pytest.raises(dg.InputError, match=r"403.*retry will not help.*--root"):
        load_splits("gwhd")
    assert zenodo.starts == [0]


def test_download_checks_free_space(zenodo, monkeypatch):
    monkeypatch.setattr(datasets, "GWHD_SIZE", 10**18)
    with pytest.raises(dg.InputError, match="GB free"):
        load_splits("gwhd")


def test_second_download_waits_visibly_and_obeys_ctrl_c(zenodo, tmp_path, capsys):
    with write_file(tmp_path / "dg-detection/gwhd_2021.lock", "").open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(SystemExit, match="130"):
            datasets.main(["--data", "gwhd"])
    assert "Waiting for another process" in capsys.readouterr().err


def test_batches_are_independent_of_schedule():
    splits = load_splits("demo")
    plain, nested = load_batches(splits, 6), load_batches(splits, 4, first_step=2, workers=2, alternating=True)
    assert torch.cat([batch.targets.domains for batch in plain]).bincount().tolist() == [4, 4, 4]
    for a, b in zip(plain[2:], nested[::7], strict=True):
        assert torch.equal(a.images, b.images)
    for domain in range(3):
        assert nested[1 + 2 * domain].targets.domains.tolist() == [domain]
        assert domain not in nested[2 + 2 * domain].targets.domains


@pytest.mark.parametrize("crop", [0, 64])
def test_mixed_sizes_give_few_shapes_and_each_image_is_decoded_once(tmp_path, monkeypatch, crop):
    rng, records = np.random.default_rng(0), []
    for index in range(20):
        size = rng.integers(80, 300, 2)
        corners = rng.random((rng.integers(40), 2)) * (size - 20)
        shapes = [datasets.Shape("a", [*corner, *(corner + 20)]) for corner in corners]
        records.append(
            datasets.build_record(write_image(tmp_path / f"{index}.png", tuple(size)), "north", shapes, "", {})
        )
    decoded, read_image = [], datasets.read_image
    monkeypatch.setattr(
        datasets, "read_image", lambda path, **options: decoded.append(path) or read_image(path, **options)
    )
    batches = load_batches(datasets.Splits(records, [], [], ["a"], tmp_path), 60, workers=3, image_size=160, crop=crop)
    assert len({batch.images.shape for batch in batches}) <= (1 if crop else 4)
    assert len({batch.targets.boxes.shape for batch in batches}) == 1
    assert batches[0].images.dtype == torch.uint8
    assert sorted(decoded) == sorted(record.path for record in records)


def test_cache_respects_free_memory(monkeypatch, capsys):
    monkeypatch.setattr(datasets, "get_free_memory", lambda: 2 * 3 * 96 * 96 * 10.5)
    assert len(load_batches(load_splits("demo"), 30)) == 30
    assert "10 of 405 training images stay in memory" in capsys.readouterr().out


def test_sampler_shards_itself_or_yields_every_processs_batches(monkeypatch):
    monkeypatch.setattr(dg, "get_world_size", lambda: 2)
    by_rank = []
    for rank in range(2):
        monkeypatch.setattr(dg, "get_rank", lambda rank=rank: rank)
        by_rank.append(list(dg.DomainSampler([0, 1] * 20, 4, steps=3)))
    unsharded = dg.DomainSampler([0, 1] * 20, 4, steps=3, shard=False)
    batches = list(unsharded)
    assert len(unsharded) == 6 and [batches[0::2], batches[1::2]] == by_rank
    with pytest.raises(ValueError, match=r"shard=False.*use_distributed_sampler=False"):
        hasattr(dg.DomainSampler([0, 1], 2, steps=1), "drop_last")  # as accelerate and Lightning do before they shard


def test_sampler_mixes_domains_and_limits_small_ones():
    domains = np.arange(400) % 4
    pairs = Counter(frozenset(domains[batch]) for batch in dg.DomainSampler(domains, 2, steps=120))
    assert len(pairs) == 6 and min(pairs.values()) > 10
    domains = np.array([0] * 135 + [1] + [2] * 135)
    (drawn,) = dg.DomainSampler(domains, 330, steps=1)
    assert Counter(domains[drawn]) == {0: 160, 1: 10, 2: 160} and set(drawn) == set(range(271))


def test_sampler_continues_across_passes():
    domains = [0, 1] * 20
    loader = torch.utils.data.DataLoader(range(40), batch_sampler=dg.DomainSampler(domains, 4, steps=5))
    assert len(loader) == 5 and sorted(torch.cat([*loader, *loader]).tolist()) == list(range(40))


# Metrics


@pytest.mark.parametrize(
    ("seed", "max_boxes", "max_detections"), [*((seed, 12, None) for seed in range(8)), (8, 400, None), (9, 400, 100)]
)
def test_map_equals_pycocotools(tmp_path, seed, max_boxes, max_detections):
    rng, annotations, detections = np.random.default_rng(seed), [], []
    ids = rng.permutation(50)[: 12 if max_boxes < 100 else 3].tolist()
    for image, boxes in zip(ids, [max_boxes, 0, *rng.integers(0, max_boxes // 2, len(ids) - 2)], strict=True):
        for index in range(boxes + 2):  # whole pixels and coarse scores make ties
            box, label = (
                np.r_[rng.integers(-5, 4 * max_boxes, 2), rng.integers(1, 30, 2)],
                int(rng.choice([1, 1, 3, 7])),
            )
            row = {"image_id": image, "category_id": label, "bbox": box.tolist()}
            if index < boxes and label != 7:
                annotations.append(row | {"id": len(annotations) + 1, "area": 1, "iscrowd": int(rng.random() < 0.15)})
            for _ in range(rng.integers(0, 3)):
                moved = box + np.r_[rng.integers(-2, 3, 2), rng.integers(-1, 3, 2)]
                detections.append(row | {"bbox": moved.tolist(), "score": round(rng.random(), 1)})
    categories = [{"id": label, "name": f"c{label}"} for label in (1, 3, 7, 9)]
    truth = {"info": {}, "images": [{"id": i} for i in ids], "annotations": annotations, "categories": categories}
    paths = write_file(tmp_path / "truth.json", truth), write_file(tmp_path / "found.json", detections)

    def convert(rows, key):
        table = np.array(
            [[sorted(ids).index(row["image_id"]), [1, 3, 7, 9].index(row["category_id"]), row[key]] for row in rows]
        )
        return evaluate.Boxes(*table[:, :2].T.astype(int), np.array([row["bbox"] for row in rows], float), table[:, 2])

    ground_truth = GroundTruth(convert(annotations, "iscrowd"), ["all"] * len(ids), ["c1", "c3", "c7", "c9"])
    actual = compute_metrics(
        Matches(ground_truth, convert(detections, "score"), max_detections=max_detections), CountingRule()
    )
    reference = compute_coco_precision(*paths, max_detections)
    expected = [np.nanmean(part) for part in (reference[0], reference[5], reference)]
    assert [actual["map50"], actual["map75"], actual["map50_95"]] == approx(expected, abs=1e-9)
    assert actual["per_class"] == approx({"c1": reference[0, :, 0].mean(), "c3": reference[0, :, 1].mean()}, abs=1e-9)
    assert actual["per_domain"] == {"all": approx(actual["map50"])}


def test_ada_counts_and_threshold():
    a, b, far, none = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60], ([], np.zeros((0, 4)), [])
    truth = concatenate_boxes([([0, 0], [a, b], [0, 0]), none, ([0, 0], [a, [40, 40, 90, 90]], [0, 1])])
    detections = concatenate_boxes(
        [([0, 0, 0], [a, a, b], [0.9, 0.6, 0.4]), none, ([0, 0, 0], [a, far, b], [0.8, 0.7, 0.1])]
    )
    matches = Matches(GroundTruth(truth, ["x", "x", "y"], ["ear", "absent"]), detections)
    result = compute_metrics(matches, CountingRule(0.3))
    assert result["ada"] == approx(((1 / 3 + 1) / 2 + 1) / 2)  # the detection inside the crowd is ignored
    assert result["per_domain"] == approx({"x": (51 + 50 * 2 / 3) / 101, "y": 1})
    assert result["worst_domain_map50"] == result["per_domain"]["x"] and list(result["per_class"]) == ["ear"]
    assert result["count_error"] == approx(1 / 3) and choose_threshold(
        matches.truth, detections, ["ear"], CountingRule()
    ) == approx(0.25)
    assert result["counts"]["x"] == {"ear": {"objects": 2, "detections": 3, "precision": approx(2 / 3), "recall": 1}}
    assert compute_metrics(Matches(matches.truth, concatenate_boxes([none] * 3)), CountingRule())["map50"] == 0


def test_difficult_box_and_cross_class_suppression():
    a, hard, inside = [0, 0, 10, 10], [20, 20, 60, 60], [25, 25, 35, 35]
    truth = GroundTruth(concatenate_boxes([([0, 0], [a, hard], [0, DIFFICULT])]), ["x"], ["ear", "weed"])
    detections = concatenate_boxes([([0, 0, 0, 1], [hard, inside, a, a], [0.9, 0.8, 0.7, 0.6])])
    result = compute_metrics(Matches(truth, detections), CountingRule())
    assert compute_metrics(Matches(truth, detections), CountingRule(class_groups={"weed": 1}))["count_bias"] == 2
    assert result["map50"] == 0.5 and result["count_bias"] == 1 and list(result["counts"]["x"]) == ["ear"]


def test_classes_that_coincide_in_the_labels_get_different_groups():
    person, coat, car = [0, 0, 20, 40], [0, 4, 20, 36], [50, 0, 90, 20]
    images = [([0, 1, 2], [person, coat, car], [0, 0, 0])] * 30 + [([0, 2], [car, car], [0, 0])]  # one labelling error
    assert evaluate.group_classes(GroundTruth(concatenate_boxes(images), ["a"] * 31, ["person", "coat", "car"])) == {
        "coat": 1
    }


# Whole runs

RUN_FLAGS = [
    "--size",
    "small",
    "--weights",
    "none",
    "--image-size",
    "64",
    "--crop",
    "0",
    "--batch-size",
    "2",
    "--device",
    "cpu",
]
SOURCE_FILES = ["dg_common.py", "dg_fcos.py", "dg_frcnn.py", "dg_yolov3.py", "datasets.py", "evaluate.py"]


def test_source_files_run_the_paper_without_dg_support(tmp_path):
    for name in SOURCE_FILES:
        shutil.copy(ROOT / name, tmp_path)
    sets = [["gwhd", "--root", write_gwhd(tmp_path / "gwhd")], ["urpc", "--root", write_urpc(tmp_path / "urpc")]]
    sets.append(["driving", "--root", write_driving_sets(tmp_path / "driving"), "--target", "idd"])
    runs = [(script.__name__, ["--data", *map(str, flags)]) for script, flags in zip(MODELS, sets, strict=True)]
    program = f"""
import importlib, sys
sys.modules["dg_support"] = None  # hides an installed copy
import dg_common, dg_fcos, test_dg
flags = [*test_dg.RUN_FLAGS, "--epochs", "2", "--epoch-steps", "2"]
for name, data_flags in [*{runs}, ("dg_yolov3", [])]:
    importlib.import_module(name).main([*data_flags, *flags])
test_dg.test_presets_match_section_5(dg_fcos, "gwhd")
dg_fcos.main(["--data", "gwhd", "--root", "gwhd", *flags, "--recipe", "strong"])
"""
    shutil.copy(ROOT / "test_dg.py", tmp_path)
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.splitlines()[-1] == "error: --recipe strong needs the directory dg_support/, which is missing"
    assert result.stdout.count("| all images") == 4
    expected = {
        "best.pt",
        "last.pt",
        "config.json",
        "images.json",
        "log.jsonl",
        "metrics.json",
        "predictions.json",
        "ground_truth.json",
    }
    assert [expected - {path.name for path in run.iterdir()} for run in (tmp_path / "runs").iterdir()] == [set()] * 4


def test_killed_run_resumes_bit_identically(tmp_path):
    flags = [
        "--data",
        "gwhd",
        "--root",
        write_gwhd(tmp_path / "gwhd"),
        *RUN_FLAGS,
        "--epochs",
        "3",
        "--epoch-steps",
        "3",
    ]
    dg_fcos.main([*flags, "--out", tmp_path / "whole"])
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "dg_fcos.py", *flags, "--workers", "1", "--out", tmp_path / "killed"]
    with subprocess.Popen(command, cwd=ROOT, env=environment) as process:
        while not (tmp_path / "killed/last.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed/metrics.json").exists()
    dg_fcos.main(["--out", tmp_path / "killed", "--resume", "--workers", "0", "--device", "cpu"])
    assert read_outcome(tmp_path / "killed") == read_outcome(tmp_path / "whole")


def test_damaged_image_is_named_when_met_and_the_run_is_saved(tmp_path):
    path = write_gwhd(tmp_path / "gwhd") / "images/val0.png"
    os.truncate(path, path.stat().st_size // 2)
    flags = ["--data", "gwhd", "--root", tmp_path / "gwhd", *RUN_FLAGS, "--epoch-steps", "3", "--out", tmp_path / "run"]
    with pytest.raises(SystemExit, match=r"val0\.png: cannot read the image"):
        dg_yolov3.main(flags)
    assert torch.load(tmp_path / "run/last.pt")["trainer"]["steps"] == 3
    write_image(path)
    assert dg_yolov3.main([*flags, "--resume"]).metrics["epoch"] == 1


def test_early_stopping_anneals_and_keeps_that_model(tmp_path, monkeypatch):
    scores = iter([0, 0, 0, 0.3, 0.3, 0.2, 0.25, 0.26])
    validate = evaluate.validate_checkpoint
    monkeypatch.setattr(
        evaluate,
        "validate_checkpoint",
        lambda *args: (
            validate(*args) | {"validation": {"map50": next(scores), "objects": 1, "precision": 0, "recall": 0}}
        ),
    )
    flags = ["--data", "gwhd", "--root", write_gwhd(tmp_path / "gwhd"), *RUN_FLAGS, "--epoch-steps", "2"]
    directory, metrics = dg_yolov3.main([*flags, "--epochs", "50", "--patience", "2", "--out", tmp_path / "run"])
    assert len(read_log(directory)) == torch.load(directory / "best.pt")["epoch"] == metrics["epoch"] == 8
    assert torch.load(directory / "last.pt")["trainer"]["optimizer"]["param_groups"][0]["lr"] < 0.02 * 3e-3
    assert dg.find_best_epoch([{"epoch": 1, "val_map50": 0.6}, {"epoch": 2, "val_map50": 0.1, "annealed": True}]) == 1


def test_processes_take_consecutive_gpus_from_the_named_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", id)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [dg.choose_device(name).index for name in ("cuda", "cuda:2")] == [1, 3]


@every_script
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("flags", ["--precision auto", "--precision float16", "--compile"])
def test_cuda_learns_the_demo(script, flags, tmp_path):
    torch.compiler.reset()
    assert script.main([*flags.split(), "--device", "cuda", "--out", tmp_path]).metrics["map50"] > 0.9


@every_script
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_losses_match_the_cpus(script):
    (batch,) = load_batches(replace(load_splits("demo"), classes=["disc", "square"]), 1)
    cpu, cuda = (make_trainer(build_small_model(script).to(device)).step(batch) for device in ("cpu", "cuda"))
    tolerance = 0.25 if script is dg_frcnn else 0.02  # which samples with each device's own random numbers
    for name in cpu.keys() - {"image_accuracy", "instance_accuracy"}:
        assert cuda[name].item() == approx(cpu[name].item(), rel=tolerance, abs=tolerance), name
