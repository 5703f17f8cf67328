"""Measures how much of the domain the trained features still hold, with a new linear classifier.

A run's own discriminators cannot show this: they also reach chance when they are outpaced, or the features collapse.
"""

import itertools
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import datasets
import dg_common as dg

ROWS_PER_IMAGE = 32
MIN_VIEWS, MAX_VIEWS = 4, 64  # of each domain, both to fit and to score
COST_FRACTION = 0.015  # of the run's training samples; a forward pass costs a third of a step
WEIGHT_DECAY = 0.01

type Projections = dict[str, dict[str, np.ndarray]]  # level -> domain -> points [views, 2]


@torch.no_grad()
def extract_rows(
    trainer: dg.Trainer,
    splits: datasets.Splits,
    config: dg.Config,
    groups: list[list[datasets.Record]],
    view_count: int,
) -> dict[str, Tensor]:
    """Return what s and t would receive, [groups, views, rows, channels], of training views of each group's images."""
    rng = np.random.default_rng(0)
    records = [group[index] for group in groups for index in np.resize(rng.permutation(len(group)), view_count)]
    distinct = {record: index for index, record in enumerate(dict.fromkeys(records))}
    dataset = datasets.TrainingDataset(replace(splits, train=list(distinct)), replace(config, recipe="paper"))
    dataset.domains = [0] * len(dataset)  # the target's index would be out of range
    items = [(distinct[record], [number]) for number, record in enumerate(records)]
    samples = datasets.map_in_threads(dataset.__getitem__, items, datasets.count_workers(config.workers))
    points, instances = [], []
    for batch in itertools.batched(samples, config.batch_size):
        images, targets, domains = trainer.move_batch(dataset.collate_batch(batch))
        with dg.set_precision(trainer.device, trainer.dtype):
            features = trainer.model.extract(images / 255, targets)  # type: ignore[arg-type, operator]
        sample = dg.sample(features, domains, trainer.model.num_classes)
        points.append(sample.points[:, torch.linspace(0, sample.points.shape[1] - 1, ROWS_PER_IMAGE).long()])
        instances.append(sample.instances[:, :: dg.INSTANCES_PER_IMAGE // ROWS_PER_IMAGE])
    levels = {"image": torch.cat(points), "instance": torch.cat(instances)}
    return {level: rows.unflatten(0, (len(groups), view_count)) for level, rows in levels.items()}


def compute_probe_accuracy(fitting: Tensor, scoring: Tensor) -> float:
    """Fit a logistic regression to rows [domains, n, channels], and return its accuracy on the other rows."""
    mean, deviation = fitting.mean((0, 1)), fitting.std((0, 1)) + 1e-5
    fitting, scoring = (fitting - mean) / deviation, (scoring - mean) / deviation
    domains = torch.arange(len(fitting), device=fitting.device)[:, None]
    weight = fitting.new_zeros(len(fitting), fitting.shape[-1]).requires_grad_()
    bias = fitting.new_zeros(len(fitting)).requires_grad_()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=40, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = (
            dg.compute_cross_entropy(F.linear(fitting, weight, bias), domains)
            + WEIGHT_DECAY / 2 * weight.square().sum()
        )
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return float((F.linear(scoring, weight, bias).argmax(-1) == domains).float().mean())


def project_views(rows: Tensor) -> np.ndarray:
    """Return the first two principal components [groups, views, 2] of each view's mean feature."""
    means = rows.mean(2).cpu()
    centred = means.flatten(0, 1) - means.mean((0, 1))
    components = torch.linalg.svd(centred, full_matrices=False).Vh[:2]
    return (centred @ components.T).unflatten(0, means.shape[:2]).numpy()


def probe_domains(
    trainer: dg.Trainer, splits: datasets.Splits, config: dg.Config
) -> tuple[dg.Json | None, Projections]:
    """Return the "probe" of metrics.json, which needs two sources, and a plot's points, the target's included.

    The probe is fitted on training images. It is scored on the validation images if every source has some, and
    otherwise on other training images.
    """
    train, val, test = map(datasets.group_by_domain, (splits.train, splits.val, splits.test))
    uses_validation = train.keys() <= val.keys()
    fitting = [records if uses_validation else records[: (len(records) + 1) // 2] for records in train.values()]
    scoring = [val[domain] if uses_validation else records[len(records) // 2 :] for domain, records in train.items()]
    budget = COST_FRACTION * trainer.steps * config.batch_size
    view_count = int(np.clip(budget // len(train), MIN_VIEWS, MAX_VIEWS))
    trainer.model.eval()
    torch.manual_seed(0)
    rows = extract_rows(trainer, splits, config, [*fitting, *scoring, *([splits.test] if test else [])], view_count)
    names = [*train, "target"]
    projections = {level: dict(zip(names, project_views(x[len(train) :]), strict=False)) for level, x in rows.items()}
    if len(train) < 2:
        return None, projections
    probe: dg.Json = {"chance": 1 / len(train), "scored_on": "val" if uses_validation else "train", "views": view_count}
    for level, values in rows.items():
        probe[level] = compute_probe_accuracy(*values.flatten(1, 2).split(len(train))[:2])
    return probe, projections
