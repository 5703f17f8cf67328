"""The method of "Domain Generalisation for Object Detection under Covariate and Concept Shift", for any detector.

1. The method: the GRL, the five losses, Eq. 24, Algorithm 1, and the features that the DG heads receive.
2. What the detectors share: the padded batch, two normalisation layers, box selection and initial weights.
3. What the runs share: the settings, the output directory, the log, early stopping and the checkpoint.

The paper writes its adversarial terms as log-likelihoods that the heads maximise. Here every term is a cross-entropy
that its head minimises, and the features receive the reversed gradient. docs/method.md lists the differences.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import io
import itertools
import json
import math
import os
import re
import shutil
import signal
import sys
import threading
import time
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Self

import filelock
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.func import functional_call

__version__ = "0.5.0"

type Losses = dict[str, Tensor]
type State = dict[str, Tensor]  # a state dict
type Images = list[Tensor] | Tensor  # RGB in 0..1: a list of [3, H, W], or one padded [B, 3, H, W]
type Targets = list[dict[str, Tensor]] | PaddedTargets  # per image: "boxes" [n, 4], "labels" [n] in 1..K, "domain"
type ListBatch = tuple[Sequence[Tensor], Sequence[Mapping[str, Any]], Sequence[int]]  # images, targets and domains
type Alphas = Sequence[float] | Literal["auto"]
type Scalar = float | Tensor
type BuildBody = Callable[[list[int], bool], nn.Module]  # (strides, whether the input is normalised) -> a backbone
type Json = dict[str, Any]

TERMS = ("dadv", "dins", "cst", "erc", "cel")  # in the order of their alphas in Eq. 24
ALPHAS = (0.5, 0.5, 0.5, 0.05, 0.0001)  # section 5
METHODS: dict[str, tuple[str, ...]] = {"dg": TERMS, "bba": TERMS[:3], "cca": TERMS[3:], "baseline": ()}  # Table 4
REVERSAL = 0.03  # the final scale of the GRL
CONSISTENCY_SCALE = 0.1  # times the GRL's scale, because the gradient of a norm does not vanish near zero
IGNORED = -1  # the label of an instance that no loss uses


# 1. The GRL and the five losses. A Sample holds points of the map F, and instances F[B] with labels and domains.


def scale_gradient(x: Tensor, factor: Scalar) -> Tensor:
    """Return x, with its gradient multiplied by `factor`."""
    return x.detach() + (x - x.detach()) * factor


def reverse_gradient(x: Tensor, reversal: Scalar) -> Tensor:
    """The gradient reversal layer (GRL)."""
    return scale_gradient(x, -reversal)


def compute_domain_loss(discriminator: nn.Module, features: Tensor, domains: Tensor, reversal: Scalar) -> Tensor:
    """Eq. 4 for s, Eq. 20 for t: the discriminator learns each row's domain, and the features learn to hide it."""
    logits = discriminator(reverse_gradient(features, reversal))  # [B, n, |D|]
    return compute_cross_entropy(logits, domains[:, None])


def compute_cst_loss(s: nn.Module, t: nn.Module, sample: Sample, strength: Scalar) -> Tensor:
    """Eq. 21: the features learn to make the two frozen discriminators agree on each image."""
    image_mean = apply_frozen(s, scale_gradient(sample.points, strength)).softmax(-1).mean(1)  # [B, |D|]
    instance_mean = apply_frozen(t, scale_gradient(sample.instances, strength)).softmax(-1).mean(1)
    return (instance_mean - image_mean).norm(dim=-1).mean()


def compute_erc_loss(classifiers: Sequence[nn.Module], sample: Sample, reversal: Scalar) -> Tensor:
    """Eq. 18: gamma_D learns the classes of domain D, and the features learn to defeat it."""
    logits = apply_heads(classifiers, reverse_gradient(sample.instances, reversal), sample.domains)
    return compute_cross_entropy(logits, sample.labels)


def compute_cel_own_loss(classifiers: Sequence[nn.Module], sample: Sample) -> Tensor:
    """Eq. 23, first sum: gamma'_D learns the classes of domain D from frozen features."""
    logits = apply_heads(classifiers, sample.instances.detach(), sample.domains)
    return compute_cross_entropy(logits, sample.labels)


def compute_cel_cross_loss(classifiers: Sequence[nn.Module], sample: Sample) -> Tensor:
    """Eq. 23, second sum: for each D, the other domains' features learn to satisfy a frozen gamma'_D."""
    domains = torch.arange(len(classifiers), device=sample.domains.device)
    instances = sample.instances.flatten(0, 1).expand(len(classifiers), -1, -1)  # every classifier gets all of them
    logits = apply_heads(classifiers, instances, domains, frozen=True)
    logits = logits.unflatten(1, sample.labels.shape)  # [|D|, B, n, K + 1]
    is_other_domain = domains[:, None] != sample.domains
    return compute_cross_entropy(logits, torch.where(is_other_domain[..., None], sample.labels, IGNORED))


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean, for classes in the last dimension and `labels` that are broadcast over the others."""
    labels = labels.expand(logits.shape[:-1])
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), ignore_index=IGNORED)


def apply_frozen(head: nn.Module, x: Tensor) -> Tensor:
    """Return head(x), with a gradient for x and none for the head."""
    return functional_call(head, {name: value.detach() for name, value in head.named_parameters()}, (x,))


def apply_heads(heads: Sequence[Any], x: Tensor, indices: Tensor, frozen: bool = False) -> Tensor:
    """Return heads[indices[i]](x[i]) for every i. Linear layers are batched, and `indices` stays on the device."""
    if type(heads[0]) is nn.Sequential:
        for depth in range(len(heads[0])):
            x = apply_heads([head[depth] for head in heads], x, indices, frozen)
        return x
    if type(heads[0]) is nn.ReLU:
        return x.relu()
    if type(heads[0]) is nn.Linear and heads[0].bias is not None:
        weights = torch.stack([head.weight for head in heads]).index_select(0, indices)
        biases = torch.stack([head.bias for head in heads]).index_select(0, indices)
        if frozen:
            weights, biases = weights.detach(), biases.detach()
        return torch.baddbmm(biases[:, None], x, weights.mT)
    outputs = torch.stack([apply_frozen(head, x) if frozen else head(x) for head in heads])
    return outputs[indices, torch.arange(len(x), device=x.device)]


# Eq. 24


class Objective(NamedTuple):
    """The weights of the DG terms."""

    alphas: dict[str, Scalar]  # of each term in use
    reversal: float
    as_written: bool = False  # omits our changes to the five terms

    def get_grl_scale(self, progress: float) -> float:
        """It rises from 0 to `reversal`, as in Ganin and Lempitsky, the paper's [61]. As written, it is always 1."""
        return 1.0 if self.as_written else self.reversal * math.tanh(5 * progress)

    def get_cel_own_weight(self) -> Scalar:
        """The weight of Eq. 23's first sum is 1, because SGD would never train gamma' at an alpha of 0.0001."""
        return self.alphas["cel"] if self.as_written else 1.0


def compute_dg_losses(model: Model, sample: Sample, objective: Objective, grl_scale: Scalar) -> Losses:
    """Return those of the last five terms of Eq. 24 that have an alpha, unweighted."""
    s, t = model.image_discriminator, model.instance_discriminator
    gammas, gammas_prime = list(model.erc_classifiers), list(model.cel_classifiers)
    alphas = objective.alphas
    losses = {}
    if "dadv" in alphas:  # Eq. 4
        losses["dadv"] = compute_domain_loss(s, sample.points, sample.domains, grl_scale)
    if "dins" in alphas:  # Eq. 20
        losses["dins"] = compute_domain_loss(t, sample.instances, sample.domains, grl_scale)
    if "cst" in alphas:  # Eq. 21
        losses["cst"] = compute_cst_loss(s, t, sample, 1.0 if objective.as_written else grl_scale * CONSISTENCY_SCALE)
    if "erc" in alphas:  # Eq. 18
        losses["erc"] = compute_erc_loss(gammas, sample, grl_scale)
    if "cel" in alphas:  # Eq. 23
        own_loss = compute_cel_own_loss(gammas_prime, sample)
        own_loss = scale_gradient(own_loss, objective.get_cel_own_weight() / alphas["cel"])
        losses["cel"] = own_loss + compute_cel_cross_loss(gammas_prime, sample)
    return losses


def compute_weighted_losses(model: Model, sample: Sample | None, objective: Objective, grl_scale: Scalar) -> Losses:
    """Return each DG term times its alpha. Eq. 24 is their sum, plus the detector's L_cls and L_reg."""
    if sample is None:
        return {}
    with set_precision(sample.points.device, torch.float32):
        losses = compute_dg_losses(model, sample, objective, grl_scale)
    return {term: objective.alphas[term] * loss for term, loss in losses.items()}


def sum_losses(losses: Losses) -> Tensor:
    return torch.stack(list(losses.values())).sum()


class Model(nn.Module):
    """A detector with DG heads. Each script's subclass builds the four heads and implements `extract`."""

    num_classes: int  # K, without the background
    image_discriminator: nn.Module  # s: [..., channels of image_map] -> a logit per domain
    instance_discriminator: nn.Module  # t: [..., channels of instances] -> a logit per domain
    erc_classifiers: nn.ModuleList  # gamma_D for each domain: [..., channels of instances] -> K + 1 logits
    cel_classifiers: nn.ModuleList  # gamma'_D, likewise

    def __init__(self, detector: nn.Module, alphas: Alphas, method: str, reversal: float, as_written: bool) -> None:
        super().__init__()
        self.detector: Any = detector  # phi, beta and gamma
        self.alphas = alphas
        self.method = method
        self.reversal = reversal
        self.as_written = as_written

    def extract(self, images: Images, targets: Targets) -> Features:
        """Run one training pass of the detector."""
        raise NotImplementedError

    def forward(self, images: list[Tensor], targets: Targets | None = None, progress: float = 1.0) -> Any:
        """Return the weighted terms of Eq. 24, or in eval mode the detections. `progress` (0 to 1) ramps the GRL."""
        if not self.training:
            check_images(images)
            with set_precision(images[0].device, torch.float32):  # autocast would round the boxes to 16 bits
                return self.detector(images)
        if targets is None:
            raise ValueError("training mode needs targets; to detect, call model.eval() first")
        if not 0 <= progress <= 1:
            raise ValueError(f"progress: expected the completed fraction of training, from 0 to 1, got {progress}")
        alphas = select_alphas(self.alphas, self.method, len(self.erc_classifiers))
        objective = Objective(alphas, self.reversal, self.as_written)
        losses, sample = extract_sample(self, *move_lists(self, images, list(targets)), objective)
        losses = losses | compute_weighted_losses(self, sample, objective, objective.get_grl_scale(progress))
        if dist.is_initialized() and len(alphas) < len(TERMS):  # DistributedDataParallel awaits every head's gradient
            first = next(iter(losses))
            losses[first] = losses[first] + 0 * torch.stack([p.sum() for p in get_head_parameters(self)]).sum()
        return losses


# Algorithm 1

FULL_SHARE = 16  # a domain with fewer images than this is drawn less often, in proportion
MAX_GRADIENT_NORM = 10.0
# Automatic alphas aim at these fractions of the detection loss's gradient: about what ALPHAS give in FCOS on wheat.
AUTO_SHARES = {"dadv": 0.04, "dins": 0.025, "cst": 0.002, "erc": 0.004, "cel": 0.0003}
AUTO_INTERVAL = 25  # steps between two measurements
MAX_AUTO_ALPHA = 10.0  # bounds the amplification of a term whose gradient vanishes


class DomainSampler(torch.utils.data.Sampler[list[Any]]):
    """Algorithm 1's "sample data from each training data set", as the `batch_sampler` of a DataLoader.

    `domains` gives each image's domain. One pass has `steps` steps, and the next pass continues from there. With
    `alternating`, each step's batch is followed by those of the inner loop. Each process yields its own batches; with
    `shard=False`, it yields those of all processes, for a framework to divide. `with_seeds` pairs each index with a
    seed for its augmentation.
    """

    def __init__(
        self,
        domains: Sequence[int],
        batch_size: int,
        steps: int,
        seed: int = 0,
        alternating: bool = False,
        shard: bool = True,
        with_seeds: bool = False,
    ) -> None:
        self.members = [np.flatnonzero(np.equal(domains, domain)) for domain in np.unique(domains)]
        self.batch_size = batch_size
        self.steps = steps
        self.seed = seed
        self.alternating = alternating
        self.shard = shard
        self.with_seeds = with_seeds
        self.next_step = 0

    @property
    def drop_last(self) -> bool:
        """Only a framework that is about to divide the batches among the processes reads this."""
        if len(self.get_ranks()) < get_world_size():
            raise ValueError(
                "DomainSampler already gives each process its own batches. With accelerate's prepare(), pass "
                "DomainSampler(..., shard=False); with Lightning, pass Trainer(use_distributed_sampler=False)"
            )
        return True

    def __len__(self) -> int:
        return self.steps * len(self.get_ranks()) * len(self.list_streams())

    def __iter__(self) -> Iterator[list[Any]]:
        first_step = self.next_step
        self.next_step += self.steps
        for step in range(first_step, self.next_step):
            for stream, (domains, count) in enumerate(self.list_streams()):
                for rank in self.get_ranks():
                    yield self.draw_batch(stream, domains, (step * get_world_size() + rank) * count, count)

    def get_ranks(self) -> Sequence[int]:
        return [get_rank()] if self.shard else range(get_world_size())

    def list_streams(self) -> list[tuple[list[int], int]]:
        """Return the domains and the size of each batch of a step."""
        domains = list(range(len(self.members)))
        streams = [(domains, self.batch_size)]
        share = math.ceil(self.batch_size / len(domains))  # one domain's part of a mixed batch
        if self.alternating:
            for domain in domains:
                streams.append(([domain], share))
                streams.append(([other for other in domains if other != domain], share))
        return streams

    def draw_batch(self, stream: int, domains: list[int], start: int, count: int) -> list[Any]:
        """Take a slice of an endless sequence that interleaves the domains. It depends only on the seed."""
        shares = tuple(min(len(self.members[domain]), FULL_SHARE) for domain in domains)
        batch: list[Any] = []
        for position in range(start, start + count):
            round_index, slot = divmod(position, sum(shares))
            chosen, draw = build_domain_schedule(shares, (self.seed, stream, round_index))[slot]
            members = self.members[domains[chosen]]
            cycle, offset = divmod(round_index * shares[chosen] + draw, len(members))
            order = build_permutation(len(members), (self.seed, stream, domains[chosen], cycle))
            index = int(members[order[offset]])
            batch.append((index, [self.seed, stream, position]) if self.with_seeds else index)
        return batch


@lru_cache(maxsize=512)
def build_domain_schedule(shares: tuple[int, ...], seed: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return one round of (domain, index of its draw). Each domain's draws are spread evenly among the others'."""
    rng = np.random.default_rng(seed)
    draws = [(domain, draw) for domain, share in enumerate(shares) for draw in range(share)]
    times = [(draw + rng.random()) / shares[domain] for domain, draw in draws]
    return [draws[index] for index in np.argsort(times)]


@lru_cache(maxsize=512)
def build_permutation(length: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(length)


class Trainer:
    """Minimises Eq. 24, one `step` at a time. Under torchrun it keeps every process's weights equal."""

    def step(self, batch: Batch | ListBatch, inner_batches: Iterator[Batch | ListBatch] | None = None) -> Losses:
        """Run one iteration of Algorithm 1's outer loop. Return each unweighted loss and the accuracies of s and t.

        The fused schedule makes one update with all of Eq. 24. The alternating one also needs `inner_batches`.
        """
        if self.alternates and inner_batches is None:
            raise InputError("the alternating schedule needs the per-domain batches: call step(batch, inner_batches)")
        self.begin_step()
        images, targets, domains = self.move_batch(batch)  # sample data from each training data set
        if self.auto and self.steps % AUTO_INTERVAL == 0:
            self.balance_alphas(images, targets, domains)
        grl_scale = torch.tensor([self.objective.get_grl_scale(self.progress)])
        scalars = copy_to_device(torch.cat([grl_scale, draw_offsets(self.generator)]), self.device)
        compute_loss = self.compiled_loss if isinstance(batch, Batch) else self.compute_loss
        loss, metrics = compute_loss(images, targets, domains, scalars)
        values = torch.stack(list(metrics.values()))  # a copy, because a CUDA graph reuses its outputs' memory
        metrics = dict(zip(metrics, values.unbind(), strict=True))
        self.update(loss)
        if self.alternates and inner_batches is not None:
            with self.preserve_state():
                metrics |= self.run_inner_loop(inner_batches)
        if self.auto:
            metrics |= {f"{term}_alpha": self.zero + alpha for term, alpha in self.alphas.items()}
        self.steps += 1
        return metrics

    def compute_loss(self, images: Images, targets: Targets, domains: Tensor, scalars: Tensor) -> tuple[Tensor, Losses]:
        """Return the main update's loss and the values to log. `scalars` is the GRL's scale and the three offsets."""
        objective = self.objective
        if self.alternates:  # the first five terms of Eq. 24
            alphas = {term: alpha for term, alpha in self.alphas.items() if term in METHODS["bba"]}
            objective = Objective(alphas, objective.reversal, objective.as_written)
        detection_losses, sample = self.extract(images, targets, domains, scalars[1:])
        dg_losses = compute_weighted_losses(self.model, sample, objective, scalars[0])
        metrics = {name: loss.detach().float() for name, loss in detection_losses.items()}
        metrics |= {term: loss.detach() / self.alphas[term] for term, loss in dg_losses.items()}
        metrics |= compute_discriminator_accuracies(self.model, sample, objective)
        return sum_losses(detection_losses | dg_losses), metrics

    def run_inner_loop(self, batches: Iterator[Batch | ListBatch]) -> Losses:
        """Algorithm 1's "for each domain D". Return the last two terms of Eq. 24, of which each D has 1/|D|."""
        gammas, gammas_prime = self.model.erc_classifiers, self.model.cel_classifiers
        grl_scale = self.objective.get_grl_scale(self.progress)
        sums = {term: self.zero for term in METHODS["cca"] if term in self.alphas}

        def draw_sample(domain: int) -> Sample | None:
            images, targets, domains = self.move_batch(next(batches))
            offsets = copy_to_device(draw_offsets(self.generator), self.device)
            return self.extract(images, targets, domains - domain, offsets)[1]  # D's head is passed alone, as head 0

        def descend(term: str, loss: Tensor, weight: Scalar) -> None:
            self.update(weight * loss / len(gammas), inner=True)
            sums[term] = sums[term] + loss.detach() / len(gammas)

        for domain, (gamma, gamma_prime) in enumerate(zip(gammas, gammas_prime, strict=True)):
            own = draw_sample(domain)  # sample data from X_D
            if own and "cel" in sums:  # update gamma'_D
                descend("cel", compute_cel_own_loss([gamma_prime], own), self.objective.get_cel_own_weight())
            if own and "erc" in sums:  # update phi and gamma_D
                descend("erc", compute_erc_loss([gamma], own, grl_scale), self.alphas["erc"])
            others = draw_sample(domain)  # sample data from the other domains
            if others and "cel" in sums:  # update phi
                descend("cel", compute_cel_cross_loss([gamma_prime], others), self.alphas["cel"])
        return sums

    def __init__(
        self,
        model: Model,
        optimizer: torch.optim.Optimizer,
        total_steps: int,
        alphas: Alphas | None = None,
        method: str | None = None,
        schedule: str = "fused",
        reversal: float | None = None,
        precision: str = "auto",
        compile: bool = False,
    ) -> None:
        """The learning rate warms up, then follows a cosine to 0 at `total_steps`.

        `model` is any module with the heads and `extract` of a Model. `alphas`, `method` and `reversal` default to its
        own. `compile` applies torch.compile, with CUDA graphs, to the main update's network and losses on a Batch.
        """
        check_choice("schedule", schedule, ["fused", "alternating"])
        self.model = model
        self.optimizer = optimizer
        self.total_steps = total_steps
        self.steps = 0
        self.device = next(model.parameters()).device
        self.zero = torch.zeros((), device=self.device)
        self.generator = torch.Generator()  # separate, so that DG and its baseline share all other random numbers
        self.dtype = choose_precision(precision, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        if all(group.get("fused") for group in optimizer.param_groups):
            vars(optimizer)["_step_supports_amp_scaling"] = True  # the kernel skips an overflow without a read-back
        self.peak_rates = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.detector_parameters = [p for p in model.detector.parameters() if p.requires_grad]
        self.head_parameters = [p for p in get_head_parameters(model) if p.requires_grad]
        self.compiled_loss: Callable[..., tuple[Tensor, Losses]] = self.compute_loss
        if compile:
            self.compiled_loss = torch.compile(self.compute_loss, mode="reduce-overhead", dynamic=False)

        if alphas is None:
            alphas = getattr(model, "alphas", ALPHAS)
        if method is None:
            method = getattr(model, "method", "dg")
        if reversal is None:
            reversal = getattr(model, "reversal", REVERSAL)
        auto = isinstance(alphas, str) and alphas == "auto"
        self.alphas = select_alphas(ALPHAS if auto else alphas, method, len(model.erc_classifiers))
        self.auto = auto and bool(self.alphas)
        if self.auto:  # on the device, so that changing them needs no synchronisation
            self.alphas = {term: self.zero + alpha for term, alpha in self.alphas.items()}
        self.objective = Objective(self.alphas, reversal, getattr(model, "as_written", False))
        self.alternates = schedule == "alternating" and any(term in self.alphas for term in METHODS["cca"])

        optimised = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if self.alphas and not optimised.issuperset(self.head_parameters):
            raise InputError("the optimiser lacks the DG heads: give it model.parameters(), not only the detector's")
        if self.alternates and not isinstance(optimizer, torch.optim.SGD | torch.optim.Adam | torch.optim.AdamW):
            raise InputError(f"the alternating schedule needs SGD, Adam or AdamW, got {type(optimizer).__name__}")
        if dist.is_initialized():
            for tensor in model.state_dict().values():
                shared = tensor.contiguous()
                dist.broadcast(shared, 0)
                tensor.copy_(shared)

    @property
    def progress(self) -> float:
        return min(self.steps / self.total_steps, 1.0)

    def begin_step(self) -> None:
        if not (self.model.training and self.model.detector.training):
            self.model.train()
        self.generator.manual_seed(self.steps)
        warmup_steps = min(500, max(1, self.total_steps // 10))
        warmup = min((self.steps + 1) / warmup_steps, 1.0)
        cosine = (1 + math.cos(math.pi * self.progress)) / 2
        for group, peak_rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak_rate * warmup * cosine

    def move_batch(self, batch: Batch | ListBatch) -> tuple[Images, Targets, Tensor]:
        """Return the images, targets and domains on the device."""
        if isinstance(batch, Batch):
            padded = batch.targets.to(self.device)
            return copy_to_device(batch.images, self.device), padded, padded.domains
        images, targets, domains = batch
        with_domains = [{**target, "domain": domain} for target, domain in zip(targets, domains, strict=True)]
        return move_lists(self.model, images, with_domains)

    def extract(
        self, images: Images, targets: Targets, domains: Tensor, offsets: Tensor
    ) -> tuple[Losses, Sample | None]:
        if isinstance(images, Tensor):
            images = images / 255
        with set_precision(self.device, self.dtype):
            return extract_sample(self.model, images, targets, domains, self.objective, offsets)

    def update(self, loss: Tensor, inner: bool = False) -> None:
        """Take one optimiser step. A parameter outside the loss's graph gets neither decay nor momentum."""
        if loss.requires_grad:
            self.scaler.scale(loss).backward()
        if dist.is_initialized() and not inner:  # a custom detector may use other layers in each process
            for parameter in self.detector_parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        detector = [p for p in self.detector_parameters if p.grad is not None]
        heads = [p for p in self.head_parameters if p.grad is not None]
        if not detector and not heads:
            return
        if dist.is_initialized():
            average_gradients(detector + heads)
        self.scaler.unscale_(self.optimizer)
        for parameters in filter(None, [detector, heads]):  # separately, so that the heads cannot slow the detector
            nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        if inner:
            step_without_momentum(self.optimizer, set(detector))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=True)

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Keep extra passes out of BatchNorm's running statistics and out of the main updates' random numbers."""
        norms = get_batch_norms(self.model.detector)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), ExitStack() as stack:
            for norm in norms:
                norm.track_running_stats = False
                stack.callback(setattr, norm, "track_running_stats", True)
            yield

    def balance_alphas(self, images: Images, targets: Targets, domains: Tensor) -> None:
        """Automatic alphas, the paper's future work: move each until its term has a set fraction of F's gradient."""
        norms = torch.zeros(1 + len(self.alphas), device=self.device)
        with self.preserve_state():
            losses, sample = self.extract(images, targets, domains, self.zero.expand(3) + 0.5)
        if sample and sample.image_map is not None and sample.image_map.requires_grad:
            terms = compute_dg_losses(self.model, sample, self.objective, self.objective.get_grl_scale(1))
            for index, loss in enumerate([sum_losses(losses), *terms.values()]):
                scaled = self.scaler.scale(loss)
                (gradient,) = torch.autograd.grad(scaled, sample.image_map, retain_graph=True, materialize_grads=True)
                norms[index] = gradient.float().norm()
        if dist.is_initialized():
            dist.all_reduce(norms)
        rate = max(0.2, AUTO_INTERVAL / (self.steps + AUTO_INTERVAL))  # the mean of five, then a moving average
        for (term, alpha), norm in zip(self.alphas.items(), norms[1:], strict=True):
            target = AUTO_SHARES[term] * norms[0] / norm
            updated = alpha + rate * (target.clamp(max=MAX_AUTO_ALPHA) - alpha)
            self.alphas[term] = torch.where(target.isfinite() & (target > 0), updated, alpha)

    def trained_detector(self) -> nn.Module:
        """Return the detector to validate and save. Under torchrun, every process must call this."""
        if dist.is_initialized():
            for norm in get_batch_norms(self.model.detector):  # each process has gathered its own statistics
                for statistic in norm.buffers():
                    if statistic.is_floating_point():
                        dist.all_reduce(statistic.div_(get_world_size()))
        return self.model.detector

    def state_dict(self) -> Json:
        return {
            "steps": self.steps,
            "alphas": dict(self.alphas),
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: Json) -> None:
        self.steps = state["steps"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # only float16 has one
            self.scaler.load_state_dict(state["scaler"])
        if self.auto:
            self.alphas.update({term: alpha.to(self.device) for term, alpha in state["alphas"].items()})


@torch.no_grad()
def step_without_momentum(optimizer: torch.optim.Optimizer, parameters: set[nn.Parameter]) -> None:
    """Update phi by its own gradient, which is then cleared. The optimiser's state does not change.

    phi moves as far as that gradient would have moved it, momentum included, in a main update. The alphas therefore
    mean the same in both schedules. A second Adam for the inner updates would normalise them away.
    """
    for group in optimizer.param_groups:
        for parameter in parameters.intersection(group["params"]):
            assert parameter.grad is not None
            gradient = parameter.grad.nan_to_num(0, 0, 0)  # float16 overflows until its loss scale has settled
            parameter.grad = None
            if "betas" not in group:  # SGD
                parameter.sub_(group["lr"] * gradient / (1 - group["momentum"]))
            elif state := optimizer.state.get(parameter):  # Adam
                mean_square = state["exp_avg_sq"] / (1 - group["betas"][1] ** state["step"].clamp(min=1))
                parameter.sub_(group["lr"] * gradient / ((mean_square + gradient**2).sqrt() + group["eps"]))


def make_optimizer(model: Model, name: str, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """Return "adamw" or "sgd" for the detector and the DG heads. Biases and norms do not decay.

    The heads learn up to five times as fast, because an under-trained discriminator gives uninformative gradients.
    A submodule of the detector that has an `lr_factor` learns at that multiple of `lr`.
    """
    check_choice("optimizer", name, ["adamw", "sgd"])
    rates = dict.fromkeys(model.detector.parameters(), lr)
    for module in model.detector.modules():
        if factor := getattr(module, "lr_factor", None):
            rates |= dict.fromkeys(module.parameters(), factor * lr)
    parts = [([p for p in rates if rates[p] == rate], rate) for rate in sorted(set(rates.values()))]

    heads = get_head_parameters(model)
    max_inputs = max(p.shape[1] for p in heads if p.ndim > 1)
    max_head_rate = 4e-3 * 256 / max_inputs  # Adam moves a layer's output by about its rate times its input count
    head_rate = max(lr, min(5 * lr, max_head_rate))
    parts.append((heads, lr if getattr(model, "as_written", False) else head_rate))

    groups = []
    for parameters, rate in parts:
        trained = [p for p in parameters if p.requires_grad]
        groups.append({"params": [p for p in trained if p.ndim > 1], "lr": rate, "weight_decay": weight_decay})
        groups.append({"params": [p for p in trained if p.ndim <= 1], "lr": rate, "weight_decay": 0.0})
    if name == "sgd":  # not fused: that kernel fails when a parameter gets its first gradient after the others
        return torch.optim.SGD(groups, lr, momentum=0.9, foreach=True)
    # Fused in each group, not in the constructor, which would make Lightning refuse to clip under mixed precision.
    return torch.optim.AdamW([group | {"fused": True} for group in groups], lr)


def average_gradients(parameters: list[nn.Parameter]) -> None:
    """Average over the processes, in one exchange."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / get_world_size()
    dist.all_reduce(flat)
    for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(mean.view(gradient.shape))


def get_head_parameters(model: Model) -> list[nn.Parameter]:
    detector_parameters = set(model.detector.parameters())
    return [p for p in model.parameters() if p not in detector_parameters]


def get_batch_norms(module: nn.Module) -> list[nn.BatchNorm2d]:
    return [m for m in module.modules() if isinstance(m, nn.BatchNorm2d) and m.track_running_stats]


def select_alphas(alphas: Sequence[float] | str, method: str, num_domains: int) -> dict[str, Scalar]:
    """Return the weight of each term that `method` uses. A term whose alpha is 0 is omitted."""
    check_choice("method", method, list(METHODS))
    if isinstance(alphas, str) or len(alphas) != len(TERMS) or not all(alpha >= 0 for alpha in alphas):
        raise InputError(f'alphas: expected five non-negative numbers (or, for a Trainer, "auto"), got {alphas!r}')
    pairs = zip(TERMS, alphas, strict=True)
    selected: dict[str, Scalar] = {term: alpha for term, alpha in pairs if alpha and term in METHODS[method]}
    if selected and num_domains < 2:
        raise InputError('domain generalisation needs two or more source domains; with one, use the method "baseline"')
    return selected


# The features that the DG heads receive

INSTANCES_PER_IMAGE = 64
MIN_CLASS_SIZE = 32  # a class with fewer instances in an image is drawn less, so that the DG terms do not dominate it
MAP_POINTS_PER_SIDE = 16


class Features(NamedTuple):
    """One training pass of a detector over B images."""

    losses: Losses  # L_cls and L_reg, under any names
    image_map: Tensor  # F: [B, C, H, W]
    extents: Tensor | list[tuple[float, float]]  # [B, 2]: the fraction of the map's height and width in each image
    instances: Tensor  # F[B]: [N, C'], in the order of the images
    labels: Tensor  # [N]: 1..K, 0 for background, or IGNORED (never for all instances of an image)
    counts: list[int]  # how many of the N belong to each image


class Sample(NamedTuple):
    """The same number of map points and of instances from each of B images."""

    points: Tensor  # [B, P, C]
    instances: Tensor  # [B, n, C']
    labels: Tensor  # [B, n]
    domains: Tensor  # [B]
    image_map: Tensor | None = None  # F, where automatic alphas compare the gradients


def extract_sample(
    model: Model, images: Images, targets: Targets, domains: Tensor, objective: Objective, offsets: Tensor | None = None
) -> tuple[Losses, Sample | None]:
    """Return the detection losses, and the DG heads' inputs unless there is no DG term or no instance."""
    features = model.extract(images, targets)
    if not objective.alphas or not any(features.counts):
        return features.losses, None
    return features.losses, sample(features, domains, model.num_classes, offsets, normalise=not objective.as_written)


def draw_offsets(generator: torch.Generator | None = None) -> Tensor:
    """Return the random numbers of one Sample: for the grid's rows, its columns and the instances."""
    return 0.999 * torch.rand(3, generator=generator)  # below 1 also after rounding


def sample(
    features: Features,
    domains: Sequence[int] | Tensor,
    num_classes: int,
    offsets: Tensor | None = None,
    normalise: bool = True,
) -> Sample:
    """Take random map points and instances from each image that has an instance."""
    device = features.instances.device
    offsets = copy_to_device(draw_offsets() if offsets is None else offsets, device)
    domains = copy_to_device(domains, device)
    points = sample_map_points(features, offsets[:2]).float()
    if not all(features.counts):
        non_empty = [index for index, count in enumerate(features.counts) if count]
        points, domains = points[non_empty], domains[non_empty]
    indices = sample_instance_indices(features, num_classes, offsets[2])  # [B, n]
    instances = features.instances.index_select(0, indices.flatten()).unflatten(0, indices.shape).float()
    if normalise:  # otherwise the features can raise a cross-entropy without limit by growing in norm
        points = F.layer_norm(points, points.shape[-1:])
        instances = F.layer_norm(instances, instances.shape[-1:])
    return Sample(points, instances, features.labels[indices], domains, features.image_map)


def sample_map_points(features: Features, offsets: Tensor) -> Tensor:
    """Return a grid of points [B, P, C] of each map, shifted by `offsets` of its spacing.

    Padding is excluded, because its shape would reveal the domain.
    """
    batch_size, channels, height, width = features.image_map.shape
    device = features.image_map.device
    side = min(MAP_POINTS_PER_SIDE, height, width)
    ticks = (torch.arange(side, device=device) + offsets[:, None]) / side  # [2, side]
    fractions = copy_to_device(features.extents, device)[:, :, None] * ticks  # [B, 2, side]
    rows = (height * fractions[:, 0]).long() + height * torch.arange(batch_size, device=device)[:, None]
    columns = (width * fractions[:, 1]).long()
    cells = rows[:, :, None] * width + columns[:, None, :]
    table = features.image_map.permute(0, 2, 3, 1).reshape(-1, channels)
    return table.index_select(0, cells.flatten()).view(batch_size, -1, channels)


def sample_instance_indices(features: Features, num_classes: int, offset: Scalar) -> Tensor:
    """Return indices [B, n] of instances among which each image's classes are equally likely, as Theorem 1 assumes."""
    counts = [count for count in features.counts if count]

    def split_by_image(values: Tensor) -> Tensor:
        return torch.stack([F.pad(part, (0, max(counts) - len(part)), value=IGNORED) for part in values.split(counts)])

    device = features.labels.device
    labels = split_by_image(features.labels)  # [B, max(counts)]
    usable = (labels != IGNORED).float()
    one_hot = labels[:, None] == torch.arange(num_classes + 1, device=device)[:, None]
    class_sizes = one_hot.sum(2).gather(1, labels.clamp(min=0))
    cumulative = (usable / class_sizes.clamp(min=MIN_CLASS_SIZE)).cumsum(1)
    ticks = (torch.arange(INSTANCES_PER_IMAGE, device=device) + offset) / INSTANCES_PER_IMAGE
    positions = torch.searchsorted(cumulative, ticks * cumulative[:, -1:], right=True)
    indices = split_by_image(torch.arange(len(features.labels), device=device))
    return indices.gather(1, positions.clamp(max=max(counts) - 1))


def compute_discriminator_accuracies(model: Model, sample: Sample | None, objective: Objective) -> Losses:
    """Return how often s and t predict the domain."""
    if sample is None:
        return {}
    logits = {}
    if "dadv" in objective.alphas:
        logits["image_accuracy"] = model.image_discriminator(sample.points.detach())
    if "dins" in objective.alphas:
        logits["instance_accuracy"] = model.instance_discriminator(sample.instances.detach())
    return {name: (values.argmax(-1) == sample.domains[:, None]).float().mean() for name, values in logits.items()}


def extents(sizes: Sequence[Sequence[int]] | Tensor, padded: Tensor) -> Tensor:
    """Return `Features.extents` of images of these (height, width) in the top left corner of a padded batch."""
    heights, widths = copy_to_device(sizes, padded.device).unbind(1)
    return torch.stack([heights / padded.shape[-2], widths / padded.shape[-1]], dim=1)


# 2. The padded batch. All shapes of a training step follow from its shape, and no value is read back from the device.


@dataclass(frozen=True)
class PaddedTargets:
    """The targets of B images, with room for M boxes in each. Iteration gives the usual dict of each image."""

    boxes: Tensor  # [B, M, 4]: pixel x1 y1 x2 y2; zero in the padding
    labels: Tensor  # [B, M]: 1..K; zero in the padding
    domains: Tensor  # [B]
    sizes: Tensor  # [B, 2]: each image's height and width
    labelled: Tensor  # [B, K]: whether the image's domain labels each class

    def to(self, device: torch.device) -> PaddedTargets:
        return PaddedTargets(**{name: copy_to_device(tensor, device) for name, tensor in vars(self).items()})

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for boxes, labels, domain in zip(self.boxes, self.labels, self.domains, strict=True):
            yield {"boxes": boxes[labels > 0], "labels": labels[labels > 0], "domain": domain}


class Batch(NamedTuple):
    """A loader's output."""

    images: Tensor  # uint8 [B, 3, H, W], already resized; each image is in the top left corner
    targets: PaddedTargets


def pad_targets(
    targets: Sequence[Mapping[str, Any]], sizes: Sequence[Sequence[int]], capacity: int, num_classes: int
) -> PaddedTargets:
    """Stack the targets of images of these (height, width), with `capacity` boxes each."""
    device = targets[0]["boxes"].device
    boxes = torch.zeros(len(targets), capacity, 4, device=device)
    labels = torch.zeros(len(targets), capacity, dtype=torch.long, device=device)
    labelled = torch.ones(len(targets), num_classes, dtype=torch.bool, device=device)
    for index, target in enumerate(targets):
        count = len(target["labels"])
        boxes[index, :count] = target["boxes"]
        labels[index, :count] = target["labels"]
        labelled[index] = target.get("labelled", True)
    domains = torch.stack([copy_to_device(target.get("domain", 0), device) for target in targets])
    return PaddedTargets(boxes, labels, domains, copy_to_device(sizes, device), labelled)


def pad_batch(images: Images, targets: Targets, transform: Any, num_classes: int) -> tuple[Tensor, PaddedTargets]:
    """Resize and pad lists as the detector's torchvision `transform` does. A padded batch is returned as it is."""
    if isinstance(targets, PaddedTargets):
        return images if isinstance(images, Tensor) else torch.stack(images), targets
    pairs = [transform.resize(image, dict(target)) for image, target in zip(images, targets, strict=True)]
    resized_images, resized_targets = zip(*pairs, strict=True)
    capacity = max(1, *(len(target["labels"]) for target in targets))
    padded = pad_targets(resized_targets, [image.shape[1:] for image in resized_images], capacity, num_classes)
    return transform.batch_images(list(resized_images), transform.size_divisible), padded


def normalise_images(images: Tensor, sizes: Tensor, transform: Any) -> Tensor:
    """Apply the mean and deviation of a torchvision `transform`. The result is channels-last, and 0 in the padding."""
    statistics = zip(images.unbind(1), transform.image_mean, transform.image_std, strict=True)
    normalised = torch.stack([(channel - mean) / std for channel, mean, std in statistics], dim=-1)
    rows = torch.arange(images.shape[2], device=images.device)
    columns = torch.arange(images.shape[3], device=images.device)
    return (normalised * is_inside_image(rows, columns, sizes)[..., None]).permute(0, 3, 1, 2)


def is_inside_image(rows: Tensor, columns: Tensor, sizes: Tensor) -> Tensor:
    """Return a mask [B, rows, columns] of a grid of pixel coordinates, which is False in the padding."""
    return (rows < sizes[:, :1])[:, :, None] & (columns < sizes[:, 1:])[:, None, :]


def move_lists(
    model: Model, images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]]
) -> tuple[Images, Targets, Tensor]:
    """Check a caller's images and targets, and return them and their domains on the model's device."""
    if len(images) != len(targets):
        raise ValueError(f"got {len(images)} images but {len(targets)} targets")
    check_images(images)
    device = next(model.parameters()).device
    checked = [check_target(model, target, f"targets[{index}]") for index, target in enumerate(targets)]
    moved = [{key: copy_to_device(value, device) for key, value in target.items()} for target in checked]
    domains = torch.stack([target["domain"] for target in moved])
    return [copy_to_device(image, device) for image in images], moved, domains


def check_images(images: Sequence[Tensor]) -> None:
    for index, image in enumerate(images):
        if not image.is_floating_point():
            raise ValueError(f"images[{index}]: expected floats from 0 to 1, such as image / 255, got {image.dtype}")
        if image.ndim != 3 or len(image) != 3:
            raise ValueError(f"images[{index}]: expected the shape [3, height, width], got {list(image.shape)}")


def check_target(model: Model, target: Mapping[str, Any], name: str) -> dict[str, Tensor]:
    """Return the target with float boxes [n, 4] and integer labels and domain, or raise a ValueError that names it."""
    for key in ("boxes", "labels", "domain"):
        if target.get(key) is None or isinstance(target[key], str):
            raise ValueError(f'{name}["{key}"]: expected numbers, got {target.get(key)!r}')
    boxes = torch.as_tensor(target["boxes"]).float()
    labels = torch.as_tensor(target["labels"])
    domain = torch.as_tensor(target["domain"])
    if boxes.numel() == 0:
        boxes = boxes.reshape(0, 4)
    if labels.ndim != 1 or boxes.shape != (len(labels), 4):
        raise ValueError(f"{name}: expected boxes [n, 4] and labels [n], got {[*boxes.shape]} and {[*labels.shape]}")
    num_domains = len(model.erc_classifiers)
    if domain.numel() != 1 or domain.item() not in range(num_domains):
        raise ValueError(f"{name}: expected a domain from 0 to {num_domains - 1}, got {domain.tolist()}")
    for label in set(labels.tolist()):
        if label not in range(1, model.num_classes + 1):
            raise ValueError(f"{name}: expected labels from 1 to {model.num_classes}, got {label}")
    valid = boxes.isfinite().all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    if not valid.all():
        raise ValueError(f"{name}: expected finite boxes with x1 < x2 and y1 < y2, got {boxes[~valid][0].tolist()}")
    optional = {key: target[key] for key in ["labelled"] if key in target}
    return optional | {"boxes": boxes, "labels": labels.long(), "domain": domain.long().reshape(())}


# Layers and box selection

MAX_CANDIDATES = 10_000  # of one image; this bounds the time of NMS


class FrozenNorm(nn.Module):
    """torchvision's FrozenBatchNorm2d in one pass over the map, and without its return to float32 under autocast."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        for name, value in [("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)]:
            self.register_buffer(name, torch.full([channels], value))

    def forward(self, x: Tensor) -> Tensor:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        return torch.addcmul(shift.to(x.dtype)[:, None, None], x, scale.to(x.dtype)[:, None, None])


class Grid(NamedTuple):
    """The pixel coordinates of a feature map's columns and rows, spaced as torchvision spaces its anchors."""

    x: Tensor
    y: Tensor
    x_spacing: int
    y_spacing: int


def build_grid(images: Tensor, feature_map: Tensor) -> Grid:
    rows, columns = feature_map.shape[2:]
    x_spacing, y_spacing = images.shape[3] // columns, images.shape[2] // rows
    x = torch.arange(columns, device=images.device) * x_spacing
    y = torch.arange(rows, device=images.device) * y_spacing
    return Grid(x.float(), y.float(), x_spacing, y_spacing)


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return rows[b, indices[b]] for rows [B, N, C] and indices [B, S]."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


class Detections(NamedTuple):
    """The detections in a batch, highest score first."""

    boxes: Tensor  # [n, 4]: pixel x1 y1 x2 y2
    labels: Tensor  # [n], from 1
    scores: Tensor  # [n]
    image_indices: Tensor  # [n]

    def select(self, index: Tensor) -> Detections:
        return Detections(*(column[index] for column in self))

    def split_by_image(self, image_count: int) -> list[Detections]:
        return [self.select(self.image_indices == index) for index in range(image_count)]


def select_detections(boxes: Tensor, scores: Tensor, sizes: Tensor, score_floor: Scalar, max_iou: float) -> Detections:
    """Clip, threshold and suppress the candidates of a whole batch: boxes [B, A, K or 1, 4] and scores [B, A, K]."""
    from torchvision.ops import batched_nms  # imported here, so that scoring a file does not wait for torchvision

    if not torch.jit.is_tracing() and scores[0].numel() > MAX_CANDIDATES:
        lowest = scores.flatten(1).topk(MAX_CANDIDATES + 1, sorted=False).values.amin(1)
        score_floor = lowest.clamp(min=score_floor)[:, None, None]
    image_indices, anchors, classes = torch.nonzero(scores > score_floor).unbind(1)
    boxes = boxes.expand(-1, -1, scores.shape[2], -1)[image_indices, anchors, classes]
    boxes = clip_boxes(boxes, sizes[image_indices])
    detections = Detections(boxes, classes + 1, scores[image_indices, anchors, classes], image_indices)
    keep = batched_nms(boxes, detections.scores, image_indices * scores.shape[2] + classes, max_iou)
    has_area = (boxes[:, 2] - boxes[:, 0] >= 0.01) & (boxes[:, 3] - boxes[:, 1] >= 0.01)
    return detections.select(keep[has_area[keep]])


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip boxes [..., 4] to images of these (height, width) [..., 2]."""
    heights, widths = sizes.unbind(-1)
    return boxes.clamp(min=0).minimum(torch.stack([widths, heights, widths, heights], dim=-1).float())


def detect_in_list(detector: Any, images: list[Tensor]) -> list[dict[str, Tensor]]:
    """Apply a detector's batched `detect` in torchvision's convention, with boxes in the pixels of the given images."""
    if detector.training:
        raise ValueError("in training mode, call the DG model with targets; to detect, call eval() first")
    no_objects = [{"boxes": image.new_zeros(0, 4), "labels": image.new_zeros(0)} for image in images]
    padded, targets = pad_batch(images, no_objects, detector.transform, 0)
    per_image = detector.detect(padded, targets.sizes, detector.score_floor).split_by_image(len(images))
    results = [{"boxes": part.boxes, "labels": part.labels, "scores": part.scores} for part in per_image]
    return detector.transform.postprocess(results, targets.sizes.tolist(), [image.shape[1:] for image in images])


# Initial weights


class InitialWeights(NamedTuple):
    source: str  # for messages
    state: State  # of a backbone or of a whole detector; empty for random weights
    classes: Sequence[str] = ()  # the detector's, if their names are known
    checkpoint: Json | None = None  # if the weights come from one of our runs
    class_indices: Sequence[int | None] | None = None  # for each class to train, its index in `classes`

    def match_classes(self, classes: list[str]) -> InitialWeights:
        """Join the classes by name, if the names are known."""
        if not self.classes:
            return self
        indices = match_class_names(classes, self.classes)
        if unknown := [name for name, index in zip(classes, indices, strict=True) if index is None]:
            log_message(f"Classes that {self.source} lacks, initialised at random: {', '.join(unknown)}")
        return self._replace(class_indices=indices)


def fold_case(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def get_class_key(name: str) -> str:
    """Like `fold_case`, but also without spaces, hyphens and underscores between words: "A-" is not "A"."""
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", "", fold_case(name))


def match_class_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return each name's index in `known`. Another spelling matches only if neither list has two such names."""

    def find_index(name: str) -> int | None:
        if name in known:
            return known.index(name)
        alike = {other for other in [*names, *known] if get_class_key(other) == get_class_key(name)} - {name}
        if len(alike) != 1 or alike.intersection(names):
            return None
        return known.index(alike.pop())

    return [find_index(name) for name in names]


def read_run_weights(config: Config) -> InitialWeights | None:
    """Return the weights of the resumed run, of the checkpoint to fine-tune, or none for --backbone; else None."""
    if config.resume and (path := Path(config.out or "", "last.pt")).exists():
        checkpoint = read_checkpoint(path, config.script)
        return InitialWeights(str(path), checkpoint["detector"], checkpoint["classes"], checkpoint)
    if parent := read_checkpoint_if_ours(config.weights, config.script):
        return InitialWeights(config.weights, drop_batch_counts(parent["detector"]), parent["classes"], parent)
    if config.backbone and config.weights not in ("imagenet", "none"):
        raise InputError(
            f"--backbone has its own weights; --weights takes only none or a best.pt, got {config.weights}"
        )
    return InitialWeights(config.weights, {}) if config.backbone else None


def read_weights_file(source: str) -> InitialWeights:
    """Read the state dict in a file, or with dg_support in a .safetensors file, at a URL or in hf:REPO."""
    if source.startswith(("hf:", "https://")) or source.endswith(".safetensors"):
        state = import_support("weights", f"--weights {source}").read_remote_state(source)
    else:
        state = load_torch_file(Path(source).expanduser())
    if not isinstance(state, dict):
        raise InputError(f"{source}: expected a state dict, got {type(state).__name__}")
    tensors = {name: value for name, value in state.get("detector", state).items() if isinstance(value, Tensor)}
    return InitialWeights(source, drop_batch_counts(tensors))


def drop_batch_counts(state: State) -> State:
    """Without BatchNorm's counts, the scripts treat the weights as pretrained and freeze the ResNet's norms."""
    return {name: value for name, value in state.items() if not name.endswith("num_batches_tracked")}


def load_state(module: nn.Module, state: State, source: str) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{source} does not fit this network and --size ({cause})") from error


def load_detector_state(
    detector: nn.Module, weights: InitialWeights, class_layers: Mapping[str, tuple[int, int]]
) -> None:
    """Load a whole detector. Classes keep their rows by name or, without names, if their number is unchanged.

    `class_layers` maps the prefix of each tensor with rows per class to how often its rows repeat, and how many rows
    precede those of the first class.
    """
    state = dict(weights.state)
    for name, tensor in detector.state_dict().items():
        prefix = next((prefix for prefix in class_layers if name.startswith(prefix)), None)
        if prefix is None or name not in state:
            continue
        saved = state[name]
        state[name] = tensor
        if weights.class_indices is None and saved.shape == tensor.shape:
            state[name] = saved
        elif weights.class_indices is None:
            log_message(f"{weights.source}: {name} is for another number of classes, and is initialised at random")
        elif any(index is not None for index in weights.class_indices):
            repeats, leading = class_layers[prefix]
            old_rows, new_rows = saved.unflatten(0, (repeats, -1)), tensor.unflatten(0, (repeats, -1))
            new_rows[:, :leading] = old_rows[:, :leading]
            old_classes = old_rows[:, leading:].unflatten(1, (len(weights.classes), -1))
            new_classes = new_rows[:, leading:].unflatten(1, (len(weights.class_indices), -1))
            for new_index, old_index in enumerate(weights.class_indices):
                if old_index is not None:
                    new_classes[:, new_index] = old_classes[:, old_index]
    load_state(detector, state, weights.source)


# Devices and processes


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def copy_to_device(values: Any, device: torch.device) -> Tensor:
    """On CUDA the host does not wait for the copy. On MPS it must, or a temporary is freed too early."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def choose_device(name: str = "auto") -> torch.device:
    """Prefer CUDA. Under torchrun, join the other processes and take a GPU each, counting from the one named."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if match := re.fullmatch(r"cuda(?::(\d+))?", name):
        name = f"cuda:{int(match[1] or 0) + int(os.environ.get('LOCAL_RANK', 0))}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        available.append("mps")
    if name not in available:
        raise InputError(f"--device {name} is not available; this machine has {', '.join(available)}")
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """For "auto": bfloat16 where the hardware has it, else float16 on CUDA, else float32."""
    check_choice("precision", name, ["auto", "bfloat16", "float16", "float32"])
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def set_precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context with autocast to a 16-bit `dtype`, or without autocast for float32."""
    enabled = dtype != torch.float32
    device_type = "cpu" if device.type == "meta" else device.type
    return torch.autocast(device_type, dtype if enabled else None, enabled=enabled)


# 3. Errors, messages and files


MAX_PIXELS = 1_000_000_000  # of an image, which takes 4 bytes a pixel in memory
MARKDOWN_SYNTAX = re.compile(r"[\\|`*<\[~&$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is harmless
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class InputError(ValueError):
    """Settings, data or weights that cannot be used. The message names the cause, and is written for the user."""


class Interrupted(KeyboardInterrupt):
    """Raised by SIGINT and SIGTERM, with the signal's number."""


def check_choice(parameter: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{parameter} must be one of {', '.join(choices)}, got {value!r}")


def has_support() -> bool:
    return importlib.util.find_spec("dg_support") is not None


def import_support(module: str, feature: str) -> Any:
    """Import a module of the optional package."""
    if not has_support():
        raise InputError(f"{feature} needs the directory dg_support/, which is missing")
    return importlib.import_module(f"dg_support.{module}")


def log_message(text: str) -> None:
    """Print in the first process only, over any progress line."""
    if int(os.environ.get("RANK", 0)) == 0:
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        print(text, flush=True)


def format_table(rows: Sequence[Sequence[object]], name_columns: int = 1) -> str:
    """Return Markdown that also reads well in a terminal, and in which users' text stays text."""
    cells = [[MARKDOWN_SYNTAX.sub(r"\\\g<0>", CONTROL_CHARACTERS.sub(" ", str(cell))) for cell in row] for row in rows]
    columns = []
    for index, column in enumerate(zip(*cells, strict=True)):
        width = max(3, *map(len, column))
        is_name = index < name_columns
        header, *body = (cell.ljust(width) if is_name else cell.rjust(width) for cell in column)
        columns.append([header, "-" * width if is_name else "-" * (width - 1) + ":", *body])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


class ProgressLine:
    """On a terminal, one line that is rewritten. In a log file, a line every 30 seconds."""

    def __init__(self, unit: str, start: int = 0) -> None:
        self.unit = unit
        self.start = start
        self.start_time = self.print_time = time.monotonic()

    def update(self, completed: int, total: int, details: str = "") -> None:
        now = time.monotonic()
        is_terminal = sys.stderr.isatty()
        if get_rank() == 0 and now - self.print_time > (0.2 if is_terminal else 30):
            self.print_time = now
            seconds = (now - self.start_time) / (completed - self.start) * (total - completed)
            line = f"{self.unit} {completed}/{total}, up to {timedelta(seconds=round(seconds))} left{details}"
            if is_terminal:
                line = f"\r\033[K{line[: shutil.get_terminal_size().columns - 1]}"
            print(line, end="" if is_terminal else "\n", file=sys.stderr, flush=True)


@contextmanager
def handle_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handle SIGINT and SIGTERM, which Python allows only in the main thread."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End a command with one line in place of a traceback, if the user can fix the cause."""

    def raise_interrupted(number: int, _: object) -> None:
        raise Interrupted(number)

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot encode must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS applies in its place
    try:
        with handle_signals(raise_interrupted):
            yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except Interrupted as interruption:
        sys.exit(128 + interruption.args[0])
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(
            "error: out of memory. Use a smaller --batch-size, with --resume if the run has saved a last.pt. "
            "A new run can also take a smaller --image-size or --crop"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def name_errors(location: object) -> Iterator[None]:
    """Prefix an error in parsing with the file, or the location in it."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        raise InputError(f"{location}: the text is not UTF-8; save it with that encoding") from error
    except KeyError as error:
        raise InputError(f"{location}: the field {error} is missing") from error
    except (TypeError, IndexError, AttributeError) as error:
        raise InputError(f"{location}: a field has the wrong type for this format ({error})") from error
    except (ValueError, OSError, SyntaxError) as error:
        raise InputError(f"{location}: {error}") from error


def read_text(path: Path) -> str:
    with name_errors(path):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, object_hook: Callable[[Json], object] | None = None) -> Any:
    with name_errors(path):
        return json.loads(read_text(path), object_hook=object_hook)


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Replace `path` completely or not at all, also if the process is killed or the disk is full."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with ExitStack() as cleanup, partial.open("wb") as file:
            cleanup.callback(partial.unlink)
            yield file
            file.flush()
            os.fsync(file.fileno())
            cleanup.pop_all()
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save raises a RuntimeError
        raise OSError(f"{path} could not be written: {error.__context__ or error}") from error


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def expand_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


# The settings

PAPER_SETS = ("gwhd", "driving", "urpc")
BUILT_IN_SETS = ("demo", *PAPER_SETS)
FROM_DATA = -1  # the value of a setting that dg_support derives from the data
ENVIRONMENT_SETTINGS = ("root", "device", "workers", "compile", "out", "resume")  # they may change on a resume
NETWORK_SETTINGS = ("size", "backbone")  # a checkpoint's weights fit only these


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run. `build_parser` describes each flag, and a script's PRESETS override these defaults."""

    data: str = "demo"
    root: str | None = None
    sources: str | None = None
    target: str | None = None
    classes: str | None = None
    unlabelled: str | None = None
    skip_empty: bool = False
    recipe: str = "paper"
    flip: bool | None = None
    method: str = "dg"
    alphas: Alphas = ALPHAS
    reversal: float = REVERSAL
    as_written: bool = False
    schedule: str = "fused"
    size: str = "full"
    backbone: str | None = None
    weights: str = "none"
    blend: float = 0.0
    image_size: int = FROM_DATA
    crop: int = FROM_DATA
    optimizer: str = "adamw"
    lr: float = 1e-4
    weight_decay: float = 1e-4
    batch_size: int = 8
    epochs: int = 1
    epoch_steps: int = FROM_DATA
    max_steps: int | None = None
    patience: int = 10
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    workers: int | None = None
    compile: bool = False
    out: str | None = None
    resume: bool = False
    checkpoint: str | None = None
    predict: str | None = None
    export: str | None = None
    int8: bool = False
    scale: list[float] | None = None
    threshold: float | None = None
    max_detections: int | None = None

    max_aspect: int = 2  # an image's longer side is scaled to at most this multiple of `image_size`
    zooms: dict[str, float] = field(default_factory=dict)  # further scale factors, for sources with a wider field

    script: str = ""
    model: str = ""  # the model's class, if it is not the script's own
    options: Json = field(default_factory=dict)  # the settings that such a class adds
    given: frozenset[str] = frozenset()  # the settings that a flag named
    derived: tuple[str, ...] = ()  # the settings that were derived from the data
    fine_tunes: bool = False  # whether --weights is one of our checkpoints

    def get_settings(self) -> Json:
        """Return the "settings" of config.json."""
        metadata = ("script", "model", "options", "given", "derived", "fine_tunes")
        settings = {name: value for name, value in asdict(self).items() if name not in metadata}
        return json.loads(json.dumps(settings | self.options))

    def get_model_arguments(self) -> Json:
        return {name: getattr(self, name) for name in ("alphas", "method", "reversal", "as_written")} | self.options

    def get_scale(self, size: tuple[int, int], domain: str = "") -> float:
        """Return the factor by which training scales an image of this size."""
        return self.zooms.get(domain, 1) * self.image_size / max(min(size), max(size) / self.max_aspect)

    def find_extension(self) -> str | None:
        """Name a setting that the paper lacks and that changes the data or the sizes. Return None without one."""
        extensions = {
            f"--data {self.data}": self.data not in BUILT_IN_SETS,
            "--classes": self.classes,
            "--unlabelled": self.unlabelled,
            "--skip-empty": self.skip_empty,
            "--scale": self.scale,
            "fine-tuning a checkpoint": self.fine_tunes,
            "deriving --image-size, --crop or --epoch-steps": FROM_DATA
            in (self.image_size, self.crop, self.epoch_steps),
        }
        return next((name for name, is_used in extensions.items() if is_used), None)


def make_range_type(number_type: type, minimum: float, maximum: float = 2**31) -> Callable[[str], Any]:
    """Return an argparse type for numbers in a range."""

    def number(text: str) -> Any:
        if not minimum <= (value := number_type(text)) <= maximum:
            raise argparse.ArgumentTypeError(f"expected a value from {minimum} to {maximum}, got {text}")
        return value

    return number


def build_parser(usage: str | None, options: Json) -> argparse.ArgumentParser:
    """A flag that is not given is absent from the result, so that it can come from a preset or a saved run."""
    formatter = argparse.RawDescriptionHelpFormatter
    epilog = "Other defaults come from the script's PRESETS, or from the data."
    parser = argparse.ArgumentParser(None, None, usage, epilog, [], formatter, argument_default=argparse.SUPPRESS)
    count, positive = make_range_type(int, 0), make_range_type(int, 1)
    weight, fraction = make_range_type(float, 0), make_range_type(float, 0, 1)
    path, switch = os.path.expanduser, argparse.BooleanOptionalAction
    parser.add_argument("--version", action="version", version=__version__)

    add = parser.add_argument_group("data").add_argument
    add("--data", help="demo (default), gwhd, driving, urpc, or your own directory or CSV, COCO or YAML file")
    add("--root", help="the directory of a downloaded data set, or of a label file's images")
    add("--sources", help="domains to train on, joined by commas (default: all but the target)")
    add("--target", help="domains to test on, joined by commas")
    add("--classes", help="classes to use, as in car,van=car. OLD= drops one, and * keeps the rest")
    add("--unlabelled", help="classes that a domain has but does not label, as in south:leaf,east:leaf")
    add("--skip-empty", action="store_true", help="leave out the images without a box, as not yet labelled")
    add("--recipe", choices=["paper", "strong"], help="strong also varies each image's colour, texture and zoom")
    add("--flip", action=switch, help="mirror half of the images (default: unless class names tell left from right)")
    add("--image-size", type=make_range_type(int, 64), help="pixels of an image's shorter side (YOLOv3: longer side)")
    add("--crop", type=count, help="train on random squares of this many pixels; 0 for whole images")

    add = parser.add_argument_group("method").add_argument
    add("--method", choices=list(METHODS), help="all DG terms (default), one half of them (Table 4), or none")
    add("--alphas", nargs="+", help="the five weights of Eq. 24, or auto")
    add("--reversal", type=weight, help="the final scale of the GRL")
    add("--as-written", action="store_true", help="the paper's five terms without our scales, ramp and layer norm")
    add("--schedule", choices=["fused", "alternating"], help="one update a step (default), or Algorithm 1 literally")

    add = parser.add_argument_group("network and optimiser").add_argument
    add("--size", choices=["full", "small"], help="the paper's network (default), or one for a CPU (the demo's)")
    add("--backbone", help="a pretrained timm model in place of the paper's backbone")
    add("--weights", type=path, help="initial weights: imagenet, coco, none, FILE, hf:REPO, or a best.pt to fine-tune")
    add("--blend", type=fraction, help="the fraction of the initial weights that is averaged into the trained ones")
    add("--optimizer", choices=["adamw", "sgd"], help="SGD has momentum 0.9")
    add("--lr", type=make_range_type(float, 1e-12), help="the learning rate after warm-up")
    add("--weight-decay", type=weight, help="applies to weight matrices and kernels")
    add("--batch-size", type=positive, help="images a step in each process")
    add("--epochs", type=positive, help="the maximum number of epochs")
    add("--epoch-steps", type=count, help="steps an epoch; 0 for as many images as the training set has")
    add("--max-steps", type=positive, help="shorten the schedule to this many steps")
    add("--patience", type=positive, help="anneal and stop after this many epochs without a better validation (10)")
    add("--seed", type=count, help="determines the initial weights, the batches and their augmentation (0)")

    add = parser.add_argument_group("hardware and output").add_argument
    add("--device", help="auto (default), cpu, cuda, cuda:N or mps")
    add("--precision", choices=["auto", "bfloat16", "float16", "float32"], help="the network's number format")
    add("--workers", type=count, help="threads that load images (default: one for each core, at most 16)")
    add("--compile", action=switch, help="compile the network and its losses with torch.compile (default: no)")
    add("--out", type=path, help="a new or empty output directory (default: a new one under runs/)")
    add("--resume", action="store_true", help="continue the run in --out")

    add = parser.add_argument_group("using a trained model").add_argument
    add("--checkpoint", type=path, help="score this best.pt or run directory on --data, or --predict or --export it")
    add("--predict", type=path, help="an image, or a directory of images, to detect objects in")
    add("--export", type=path, help="write the checkpoint as this ONNX file")
    add("--int8", action="store_true", help="quantise the exported file, calibrated and scored on --data")
    add("--scale", nargs="+", type=make_range_type(float, 0.001, 64), help="enlarge images by these factors to detect")
    add("--threshold", type=fraction, help="the minimum score to count or draw (default: chosen on validation)")
    add("--max-detections", type=positive, help="score only this many detections per image and class")
    for name, default in options.items():
        parsing: Json = {"action": switch} if isinstance(default, bool) else {"type": type(default)}
        parser.add_argument(format_flag(name), help=f"(default: {default})", **parsing)
    return parser


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_flags(argv: Sequence[object] | None, usage: str | None, options: Json) -> Json:
    """Return the flags that were given."""
    parser = build_parser(usage, options)
    given = vars(parser.parse_args(None if argv is None else list(map(str, argv))))
    if given.get("alphas") == ["auto"]:
        given["alphas"] = "auto"
    elif words := given.get("alphas"):
        if len(words) != len(TERMS) or not all(re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", x) for x in words):
            parser.error(f"--alphas: expected five non-negative numbers or auto, got {' '.join(words)}")
        given["alphas"] = list(map(float, words))
    if 0 < given.get("crop", 0) < 64:
        parser.error(f"--crop: expected 0 or at least 64, got {given['crop']}")
    for name, required in [("predict", "checkpoint"), ("export", "checkpoint"), ("int8", "export"), ("resume", "out")]:
        if name in given and required not in given:
            parser.error(f"{format_flag(name)} needs {format_flag(required)}")
    for first, second in [("as_written", "reversal"), ("resume", "checkpoint")]:
        if first in given and second in given:
            parser.error(f"{format_flag(first)} cannot be combined with {format_flag(second)}")
    if "root" in given and not {"data", "resume", "checkpoint"} & given.keys():
        parser.error("--root needs --data")
    for name in given.keys() & {"data", "root"}:
        if name == "root" or given[name] not in BUILT_IN_SETS:
            given[name] = str(expand_path(given[name]))  # so that the run resumes from any working directory
    return given


def parse_config(
    argv: Sequence[object] | None,
    script: str,
    presets: Mapping[str, Json],
    usage: str | None = None,
    model: str = "",
    options: Json | None = None,
) -> Config:
    """Combine the flags with the resumed run's settings, or else with the presets. Each of `options` adds a flag."""
    options = options or {}
    given = parse_flags(argv, usage, options)
    if "resume" in given:
        values = read_resumed_settings(given, script, model)
    elif "checkpoint" in given:
        values = {}  # dg_support adds the checkpoint's
    elif parent := read_checkpoint_if_ours(given.get("weights", ""), script):
        values = import_support("training", "fine-tuning a checkpoint").inherit_settings(parent, presets, given)
    else:
        values = select_presets(presets, given)
    values = options | values | given | {"given": frozenset([*given, *values.get("given", [])])}
    option_values = {name: values.pop(name) for name in options}
    return Config(**values, script=script, model=model, options=option_values)


def select_presets(presets: Mapping[str, Json], given: Json) -> Json:
    """Merge the row "any", the row of the size, and the row of the size and data set."""
    data = given.get("data", "demo")
    size = given.get("size", "small" if data == "demo" else "full")
    values: Json = {"size": size}
    for row in ("any", size, f"{size} {data}"):
        values |= presets.get(row, {})
    if given.get("backbone"):  # it has its own weights, and modern backbones do not train at SGD's rates
        values["weights"] = "imagenet"
        if values.get("optimizer") == "sgd" and given.get("optimizer") != "sgd":
            values |= {"optimizer": "adamw", "lr": 1e-4}
    return values


def read_resumed_settings(given: Json, script: str, model: str) -> Json:
    directory = Path(given["out"])
    metadata = read_run_metadata(directory, script)
    if metadata["model"] != model:
        raise InputError(f"{directory} trains {metadata['model'] or 'the plain model'}; resume it with that class")
    settings = metadata["settings"]
    changeable = set(ENVIRONMENT_SETTINGS)
    if os.path.isabs(given.get("data", "")):  # data that has moved is checked by its contents
        changeable.add("data")
    if given.get("batch_size", 0) < settings["batch_size"] and not (directory / "metrics.json").exists():
        changeable.add("batch_size")  # so that a run can continue after running out of memory
    check_settings_agree(given, settings, given.keys() - changeable)
    history = {"given": metadata["given"], "derived": tuple(metadata["derived"]), "fine_tunes": metadata["fine_tunes"]}
    return settings | history | {"device": "auto"}


def check_settings_agree(given: Json, saved: Json, names: set[str]) -> None:
    for name in sorted(names):
        if given[name] != saved.get(name):
            raise InputError(f"{format_flag(name)} {given[name]} contradicts the run, which has {saved.get(name)}")


def open_device(config: Config) -> torch.device:
    """Choose the device, check that it computes, and name it."""
    try:
        device = choose_device(config.device)
        torch.ones(1, device=device).add(1).item()  # torch also lists a GPU that is full, or that it has no kernels for
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"torch {torch.__version__} cannot use --device {config.device}: {cause}") from error
    details = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    precision = str(choose_precision(config.precision, device)).removeprefix("torch.")
    log_message(f"Device: {device} ({details}); precision: {precision}")
    if device.type == "cpu" and config.device == "auto" and config.size == "full" and not config.checkpoint:
        log_message(f"torch {torch.__version__} finds no GPU. The full network takes hours to weeks; try --size small.")
    return device


def count_steps(config: Config, image_count: int) -> tuple[int, int]:
    """Return the steps of an epoch and of the whole schedule."""
    epoch_steps = config.epoch_steps or math.ceil(image_count / config.batch_size / get_world_size())
    total_steps = epoch_steps * config.epochs
    return epoch_steps, min(total_steps, config.max_steps or total_steps)


def build_trainer(model: Model, config: Config, image_count: int) -> Trainer:
    """Return a Trainer with the run's optimiser, schedule, precision and compilation."""
    model.detector.to(memory_format=torch.channels_last)  # convolutions are faster in it, on a CPU and on a GPU
    optimizer = make_optimizer(model, config.optimizer, config.lr, config.weight_decay)
    total_steps = count_steps(config, image_count)[1]
    if config.compile:
        log_message("The first steps compile the network, which takes minutes.")
    return Trainer(
        model, optimizer, total_steps, schedule=config.schedule, precision=config.precision, compile=config.compile
    )


# The run directory. docs/training.md describes its files.

FORMAT = 5
SAVE_INTERVAL = 300  # seconds
READ_INTERVAL = 20  # steps between two reads of the losses, each of which waits for the device
CURVE_POINTS = 60  # of a whole run, at least
MAX_LOSS = 1e6
MAX_OVERFLOWS = 20  # consecutive steps that float16's gradient scaler may skip
ANNEALED_FROM = 0.8  # the fraction of the schedule after which the cosine is below a tenth
ANNEALED_BONUS = 0.1  # added to such an epoch's mAP: at equal validation, earlier ones are worse on unseen domains
MIN_MAP = 0.01  # below this the detector has not begun to learn, and early stopping does not count epochs


class Outcome(NamedTuple):
    """The result of a script's main()."""

    folder: Path  # the output directory
    metrics: Json  # the contents of metrics.json; empty after --predict and --export


def migrate_format(path: Path, saved: Any, script: str | None) -> Json:
    """Return a config.json or a checkpoint of any released format, with every key of the present one."""
    if not isinstance(saved, dict) or not {"format", "script", "settings"} <= saved.keys():
        raise InputError(f"{path} was not written by these scripts (for initial weights, use --weights)")
    if saved["format"] > FORMAT:
        raise InputError(f"{path} has format {saved['format']}, which needs a newer version of these scripts")
    if script and saved["script"] != script:
        raise InputError(f"{path} was made by {saved['script']}.py; use that script")
    added_settings: Json = dict.fromkeys(["backbone", "export", "scale", "classes", "unlabelled"])
    added_settings |= {"recipe": "paper", "as_written": False, "blend": 0.0, "zooms": {}, "flip": True}
    added_settings |= {"int8": False, "skip_empty": False}
    added_settings["max_aspect"] = 1 if saved["script"] == "dg_yolov3" else 2
    settings = saved["settings"] = added_settings | saved["settings"]
    if isinstance(settings["scale"], float):
        settings["scale"] = [settings["scale"]]
    saved = {"model": "", "derived": [], "fine_tunes": False, "processes": 1} | saved
    sized_by_flag = saved["derived"] and "image_size" not in saved["derived"]
    saved.setdefault("given", ["image_size"] if sized_by_flag else [])
    if "detector" in saved:
        saved.setdefault("camera_scales", [saved.pop("familiar", {"scale": 1.0})["scale"]])
        saved.setdefault("training_sizes", [])
        saved.setdefault("class_thresholds", {})
        saved.setdefault("class_groups", {})
        saved.setdefault("seen", [])
        saved.setdefault("seen_paths", [[] for _ in saved["seen"]])
        saved.setdefault("has_own_signatures", bool(saved["seen"]))
    return saved


def read_run_metadata(directory: Path, script: str | None = None) -> Json:
    if not (directory / "config.json").is_file():
        raise InputError(f"{directory} holds no run: it has no config.json")
    return migrate_format(directory, read_json(directory / "config.json"), script)


def load_torch_file(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the type depends on where the file is damaged
            if is_out_of_memory(error):
                raise
            raise InputError(f"{path} is damaged, or is not a checkpoint") from error


def read_checkpoint(path: str | Path, script: str | None = None) -> Json:
    """Read a checkpoint, or a run directory's best.pt."""
    path = expand_path(path)
    if path.is_dir():
        path = path / "best.pt"
    return migrate_format(path, load_torch_file(path), script)


def read_checkpoint_if_ours(weights: str, script: str) -> Json | None:
    """Return the checkpoint that --weights names, or None for other initial weights."""
    path = expand_path(weights)
    content = load_torch_file(path) if zipfile.is_zipfile(path) else None
    return migrate_format(path, content, script) if isinstance(content, dict) and "script" in content else None


def check_directory_empty(directory: Path) -> None:
    """A run that ended before it saved any weights, as after running out of memory, counts as empty."""
    names = {path.name for path in directory.glob("*") if not path.name.startswith((".lock", ".config.json."))}
    if names and names - {"tensorboard"} != {"config.json", "images.json"}:
        advice = ", or continue its run with --resume" if "config.json" in names else ""
        raise InputError(f"{directory} is not empty; give a new --out{advice}")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other runs until this process leaves the context or dies."""
    if not os.access(directory, os.W_OK):
        raise InputError(f"{directory} is read-only; give another --out")
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(directory / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise InputError(f"{directory}: another run is using this directory") from error
        except (NotImplementedError, OSError) as error:
            log_message(f"{directory} cannot be locked ({error}); start only one run in it.")
        yield


@contextmanager
def create_output_directory(out: str | None, name: str, data_directory: Path | None = None) -> Iterator[Path]:
    """Lock the empty directory `out`, or a new runs/NAME-N. It must lie outside `data_directory`."""
    for number in itertools.count(1):
        directory = Path(out or f"runs/{name}-{number}")
        if data_directory and directory.resolve().is_relative_to(data_directory.resolve()):
            raise InputError(f"{directory} lies in the data directory {data_directory}; give another --out")
        try:
            directory.mkdir(parents=True, exist_ok=bool(out))
            break
        except FileExistsError:
            if out:
                raise
    check_directory_empty(directory)  # so that no lock file is left in someone else's directory
    with lock_directory(directory):
        check_directory_empty(directory)  # again, now that no other run can start here
        yield directory


@contextmanager
def open_run_directory(config: Config, metadata: Json, manifest: Json, data_directory: Path | None) -> Iterator[Path]:
    """Lock the run's directory, and write config.json and images.json. Under torchrun, the first process does."""
    directory = Path(config.out or "runs")
    with ExitStack() as stack:
        if get_rank() == 0:
            if config.resume:
                stack.enter_context(lock_directory(directory))
            else:
                name = f"{config.script.removeprefix('dg_')}-{Path(config.data).stem}-{config.method}"
                directory = stack.enter_context(create_output_directory(config.out, name, data_directory))
            if (directory / "metrics.json").exists():
                raise InputError(f"{directory} has just been finished by another run")
            write_text(directory / "config.json", json.dumps(metadata, indent=1))
            write_text(directory / "images.json", json.dumps(manifest))
        yield directory
    if dist.is_initialized():
        dist.destroy_process_group()


def find_best_epoch(epochs: list[Json]) -> int:
    return max(epochs, key=lambda entry: entry["val_map50"] + ANNEALED_BONUS * entry.get("annealed", False))["epoch"]


def find_last_step(epochs: list[Json], planned_steps: int, epoch_steps: int, max_stale_epochs: int) -> int:
    """Early stopping: after `max_stale_epochs` without a better validation, only the annealed part remains to run."""
    best_map, stale_epochs = 0.0, 0
    for entry in epochs:
        improved = entry["val_map50"] > best_map or best_map < MIN_MAP
        stale_epochs = 0 if improved else stale_epochs + 1
        best_map = max(best_map, entry["val_map50"])
        if stale_epochs >= max_stale_epochs:
            return min(planned_steps, epoch_steps * math.ceil(entry["step"] / ANNEALED_FROM / epoch_steps))
    return planned_steps


def average_rows(rows: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}


def format_losses(values: Mapping[str, float]) -> str:
    return " ".join(f"{name} {value:.3f}" for name, value in values.items())


class TrainingLog:
    """Collects each step's values for the progress line, TensorBoard and log.jsonl, and detects divergence."""

    def __init__(self, trainer: Trainer, directory: Path, last: Json) -> None:
        self.trainer = trainer
        self.epochs: list[Json] = last.get("log", [])  # the lines of log.jsonl
        self.rows: list[dict[str, float]] = last.get("unlogged", [])  # of the unfinished epoch's steps
        self.pending: list[Losses] = []  # of the steps whose values are still on the device
        self.overflow_count = 0
        self.progress_line = ProgressLine("step", trainer.steps)
        self.writer: Any = None
        if get_rank() == 0 and importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(directory / "tensorboard", purge_step=trainer.steps + 1, flush_secs=10)

    def record_step(self, values: Losses) -> None:
        self.pending.append(values)
        if self.trainer.steps % READ_INTERVAL == 0 or not self.rows:
            self.read_pending()
        recent = f" | {format_losses(self.rows[-1])}" if self.rows else ""
        self.progress_line.update(self.trainer.steps, self.trainer.total_steps, recent)

    def read_pending(self) -> None:
        if not self.pending:
            return
        table = torch.stack([value for values in self.pending for value in values.values()])
        if dist.is_initialized():
            dist.all_reduce(table)
        numbers = iter((table / get_world_size()).tolist())
        for step, values in enumerate(self.pending, self.trainer.steps - len(self.pending) + 1):
            row = {name: next(numbers) for name in values}
            diverged = [f"{name} is {value:g}" for name, value in row.items() if not value < MAX_LOSS]
            self.overflow_count = self.overflow_count + 1 if diverged else 0
            if self.overflow_count > (MAX_OVERFLOWS if self.trainer.scaler.is_enabled() else 0):
                raise FloatingPointError(f"at step {step}: the loss {', '.join(diverged)}")
            self.rows.append({} if diverged else row)
        self.write_scalars(average_rows(self.rows[-len(self.pending) :]))
        self.pending.clear()

    def write_scalars(self, values: Mapping[str, float]) -> None:
        if self.writer:
            for name, value in values.items():
                self.writer.add_scalar(name, value, self.trainer.steps)

    def record_epoch(self, val_map50: float, seconds: float) -> None:
        trainer = self.trainer
        means = average_rows(self.rows)
        losses = {name: mean for name, mean in means.items() if not name.endswith(("_accuracy", "_alpha"))}
        accuracies = {name: mean for name, mean in means.items() if name.endswith("_accuracy")}
        alphas = {name.removesuffix("_alpha"): mean for name, mean in means.items() if name.endswith("_alpha")}
        entry: Json = {"epoch": len(self.epochs) + 1, "step": trainer.steps, "losses": losses} | accuracies
        entry["chance"] = 1 / len(trainer.model.erc_classifiers)
        entry["val_map50"] = val_map50
        entry["seconds"] = round(seconds, 1)
        entry["annealed"] = trainer.steps > ANNEALED_FROM * trainer.total_steps
        entry["curve"] = []
        step = trainer.steps - len(self.rows)
        for rows in itertools.batched(self.rows, math.ceil(trainer.total_steps / CURVE_POINTS)):
            step += len(rows)
            entry["curve"].append({"step": step} | average_rows(list(rows)))
        self.epochs = [*self.epochs, entry]
        self.rows = []
        self.write_scalars({"val_map50": val_map50})

        parts = [f"epoch {entry['epoch']}", format_losses(losses)]
        if alphas:
            entry["alphas"] = alphas
            parts.append("alphas " + " ".join(f"{alpha:.2g}" for alpha in alphas.values()))
        if accuracies:
            parts.append(f"{format_losses(accuracies)} (chance {entry['chance']:.2f})")
        is_best = find_best_epoch(self.epochs) == entry["epoch"]
        log_message(" | ".join([*parts, f"val mAP50 {100 * val_map50:.1f}{' (best)' if is_best else ''}"]))


class Checkpointer(ExitStack):
    """Restores a resumed run, and saves after each epoch, every few minutes, and before a signal or bad data ends it.

    `metadata` is what every checkpoint of the run holds besides its weights and its validation.
    """

    def __init__(
        self, directory: Path, trainer: Trainer, config: Config, metadata: Json, weights: InitialWeights
    ) -> None:
        super().__init__()
        self.directory = directory
        self.trainer = trainer
        self.config = config
        self.metadata = metadata
        self.best: Json = {}
        self.signal_number = 0
        self.save_time = self.epoch_start_time = time.monotonic()
        self.initial_state = self.copy_detector_state() if config.blend else {}
        last = weights.checkpoint if config.resume and weights.checkpoint and (directory / "last.pt").exists() else {}
        if last:
            trainer.load_state_dict(last["trainer"])
            self.initial_state = last.get("initial", {})
            self.write_best_and_log(last)  # the run may have been killed just after it wrote last.pt
            if last["log"] and not self.best:
                self.best = read_checkpoint(directory)
        self.log = TrainingLog(trainer, directory, last)

    def __enter__(self) -> Self:
        self.enter_context(handle_signals(self.request_stop))
        if self.log.writer:
            self.callback(self.log.writer.close)
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        super().__exit__(error_type, error, traceback)
        torch.backends.cudnn.benchmark = False
        if isinstance(error, InputError) and not dist.is_initialized():  # a damaged image
            self.save_unfinished_epoch()
        if isinstance(error, KeyboardInterrupt | InputError):
            log_message(f"Stopped. To continue: --out {self.directory} --resume")
        if isinstance(error, FloatingPointError):
            advice = "Try without --as-written" if self.config.as_written else "Try a lower --lr or --reversal"
            kept = f"The checkpoints in {self.directory} are from before that. " if self.log.epochs else ""
            raise InputError(f"training diverged {error}. {kept}{advice}") from error

    def iterate_epochs(self, sampler: DomainSampler) -> Iterator[int]:
        """Yield each remaining epoch's number, with the sampler set to its remaining steps, until early stopping."""
        trainer, log = self.trainer, self.log
        epoch_steps, planned_steps = count_steps(self.config, sum(map(len, sampler.members)))
        log_message(f"{self.directory}: steps {trainer.steps} to {planned_steps}, {epoch_steps} an epoch")
        while True:
            first_step = log.epochs[-1]["step"] if log.epochs else 0
            last_step = find_last_step(log.epochs, planned_steps, epoch_steps, self.config.patience)
            if first_step >= last_step:
                return
            if last_step != trainer.total_steps:
                trainer.total_steps = last_step
                log_message(
                    f"No better validation for {self.config.patience} epochs: annealing until step {last_step}."
                )
            sampler.next_step = trainer.steps
            sampler.steps = max(0, min(first_step + epoch_steps, last_step) - trainer.steps)
            torch.backends.cudnn.benchmark = True  # the batches have few shapes
            self.epoch_start_time = time.monotonic()
            self.seed_step()
            yield len(log.epochs) + 1
            self.stop_if_requested()

    def seed_step(self) -> None:
        """With a new seed for each step, a resumed run needs no saved random state."""
        seed = int(np.random.SeedSequence([self.config.seed, self.trainer.steps, get_rank()]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.trainer.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def request_stop(self, number: int, _: object) -> None:
        if self.signal_number == number == signal.SIGINT:
            raise Interrupted(number)
        self.signal_number = number
        os.write(2, b"\nSaving, then stopping. A second Ctrl-C stops at once.\n")

    def stop_if_requested(self) -> None:
        number = self.signal_number
        if dist.is_initialized():  # all processes stop at the same step
            shared = torch.tensor(number, device=self.trainer.device)
            dist.all_reduce(shared, dist.ReduceOp.MAX)
            number = int(shared)
        if number:
            self.save_unfinished_epoch()
            raise Interrupted(number)

    def finish_step(self, values: Losses) -> None:
        self.log.record_step(values)
        is_synchronised = not self.log.pending
        if is_synchronised or not dist.is_initialized():
            self.stop_if_requested()
        if is_synchronised and time.monotonic() - self.save_time > SAVE_INTERVAL:
            self.save_unfinished_epoch()
        self.seed_step()

    def copy_detector_state(self) -> State:
        state = self.trainer.model.detector.state_dict()
        return {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in state.items()}

    def build_checkpoint(self) -> Json:
        """Return the current detector, averaged with its initial weights if --blend is set, and the metadata."""
        self.log.read_pending()
        state = self.copy_detector_state()
        for name, tensor in state.items():
            if not tensor.sum().isfinite():
                raise FloatingPointError(f"at step {self.trainer.steps}: {name} is not finite")
            if self.initial_state and tensor.is_floating_point():
                tensor.lerp_(self.initial_state[name], self.config.blend)
        return self.metadata | {"detector": state}

    def save_unfinished_epoch(self) -> None:
        if self.log.rows or self.log.pending:
            self.save_checkpoint(self.build_checkpoint())

    def finish_epoch(self, checkpoint: Json) -> None:
        """Log and save a validated checkpoint."""
        self.log.record_epoch(checkpoint["validation"]["map50"], time.monotonic() - self.epoch_start_time)
        self.save_checkpoint(checkpoint)

    def save_checkpoint(self, checkpoint: Json) -> None:
        """Write last.pt first, because it alone determines where a resumed run continues."""
        last = checkpoint | {"epoch": len(self.log.epochs), "log": self.log.epochs, "unlogged": self.log.rows}
        last |= {"trainer": self.trainer.state_dict(), "initial": self.initial_state}
        write_checkpoint(self.directory / "last.pt", last)
        self.write_best_and_log(last)
        self.save_time = time.monotonic()

    def write_best_and_log(self, last: Json) -> None:
        """Update best.pt and log.jsonl from a last.pt, if that is from the end of an epoch."""
        if last.get("unlogged"):
            return
        if find_best_epoch(last["log"]) == len(last["log"]):
            self.best = {
                key: value for key, value in last.items() if key not in ("trainer", "log", "initial", "unlogged")
            }
            write_checkpoint(self.directory / "best.pt", self.best)
        if get_rank() == 0:
            write_text(self.directory / "log.jsonl", "".join(json.dumps(entry) + "\n" for entry in last["log"]))


def write_checkpoint(path: Path, checkpoint: Json) -> None:
    if get_rank() == 0:
        with write_atomically(path) as file:
            torch.save(checkpoint, file)
