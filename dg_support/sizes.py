"""Derives the image size, the crop and the length of training from the sources' boxes and images."""

import math
from dataclasses import replace
from statistics import median_high, median_low
from typing import NamedTuple

import numpy as np

import dg_common as dg
from datasets import Record, count_classes, group_by_domain
from dg_common import FROM_DATA

# In pixels of the scaled image. The finest level of a detector has a stride of 8.
IDEAL_SIDE = 40  # five cells across the typical object; more costs time and gains little
GOOD_SIDE = 24  # three cells across the objects of the smallest class
MIN_SIDE = 10  # a class that is smaller is not learnt
MAX_ENLARGEMENT = 2.5  # beyond this, enlarging adds time and no detail
MIN_BOXES = 10  # a class with fewer, such as a mistyped one, does not affect the sizes


class NetworkLimits(NamedTuple):
    min_image_size: int  # below this, an image loses what tells large objects apart
    crop: int  # the usual one
    max_object_size: int  # that it sees whole
    max_uncropped_size: int


NETWORKS = {"small": NetworkLimits(128, 128, 192, 128), "full": NetworkLimits(640, 640, 1200, 1024)}
STEPS_PER_IMAGE = 10  # of a small network, between the two limits below
MIN_STEPS = 1400
MAX_STEPS = 3000  # of 128-pixel crops: a few minutes on two cores
MIN_FINE_TUNING_STEPS = 150
MIN_FULL_EPOCH_STEPS = 40  # 2,000 steps in 50 epochs, however small the data set


class ObjectSizes(NamedTuple):
    """The sources' boxes, as fractions of the image size."""

    typical: float  # the median side
    large: float  # the longer side that one box in twenty exceeds, or the largest class's median if that is more
    sides: dict[str, float]  # each class's median side
    lengths: dict[str, float]  # and its median longer side


def compute_box_sizes(records: list[Record], config: dg.Config) -> np.ndarray:
    """Return the widths and heights [n, 2] of the objects, once their images are scaled."""
    return np.concatenate(
        [(r.boxes[:, 2:] - r.boxes[:, :2])[~r.crowd] * config.get_scale(r.size, r.domain) for r in records]
    )


def choose_zooms(records: list[Record], config: dg.Config) -> dict[str, float]:
    """Enlarge a source whose images are larger than the others' only because they show more, as a mosaic does."""
    groups = {domain: group for domain, group in group_by_domain(records).items() if count_classes(group)}
    units = {
        domain: np.median([1 / config.get_scale(record.size) for record in group]) for domain, group in groups.items()
    }
    sides = {domain: np.median(np.sqrt(compute_box_sizes(group, config).prod(1))) for domain, group in groups.items()}
    usual_unit, usual_side = median_low(units.values()), median_high(sides.values())
    # Both must hold by a factor of about two or more: its images are larger, and its objects would be smaller.
    zooms = {domain: float(units[domain] / usual_unit) for domain in groups if usual_side / sides[domain] > 1.7}
    return {domain: round(zoom, 2) for domain, zoom in zooms.items() if 1.9 < zoom < 2 * usual_side / sides[domain]}


def measure_objects(records: list[Record], config: dg.Config) -> ObjectSizes:
    """Each domain counts the same, as in the batches, however many boxes it has."""
    groups = group_by_domain(records).values()
    by_group = [compute_box_sizes(group, config) for group in groups]
    sizes = np.concatenate(by_group)
    weights = np.concatenate([np.full(len(part), 1 / max(1, len(part))) for part in by_group])
    labels = np.concatenate([np.array(record.labels, str)[~record.crowd] for group in groups for record in group])

    def compute_quantile(values: np.ndarray, fraction: float) -> float:
        order = np.argsort(values)
        return float(values[order][np.searchsorted(weights[order].cumsum(), fraction * weights.sum())])

    counts = count_classes(records)
    common = [name for name, count in counts.items() if count >= min(MIN_BOXES, max(counts.values()))]
    sides, lengths = np.sqrt(sizes.prod(1)), sizes.max(1)
    class_sides = {name: float(np.median(sides[labels == name])) for name in common}
    class_lengths = {name: float(np.median(lengths[labels == name])) for name in common}
    large = max(compute_quantile(lengths, 0.95), *class_lengths.values())
    return ObjectSizes(compute_quantile(sides, 0.5), large, class_sides, class_lengths)


def choose_image_size(objects: ObjectSizes, native: float, network_size: str) -> int:
    """Typical objects at the ideal size, or less if that lets the large ones fit a crop; and no class too small."""
    network = NETWORKS[network_size]
    small = min(objects.sides, key=lambda name: objects.sides[name])
    large = max(objects.lengths, key=lambda name: objects.lengths[name])
    ratio = objects.lengths[large] / objects.sides[small]
    if small != large and ratio > network.max_object_size / MIN_SIDE:
        fits_full = ratio <= NETWORKS["full"].max_object_size / MIN_SIDE
        raise dg.InputError(
            f"no image size suits both {small} and {large}, which is {ratio:.0f} times as large. "
            f"{'Use --size full, or train' if fits_full else 'Train'} a model for each with --classes. "
            "To train one model all the same, give an --image-size"
        )
    size = float(np.clip(0.75 * network.crop / objects.large, *np.divide([GOOD_SIDE, IDEAL_SIDE], objects.typical)))
    size = max(size, GOOD_SIDE / objects.sides[small])
    size = min(size, network.max_object_size / objects.large)
    size = max(size, MIN_SIDE / objects.sides[small])
    size = min(size, MAX_ENLARGEMENT * native)
    return max(network.min_image_size, 32 * round(size / 32))


def choose_crop(objects: ObjectSizes, image_size: int, max_zoom: float, network: NetworkLimits) -> int:
    """Larger than the large objects; 0 if the images, also those of the `max_zoom` zoom, are no larger than that."""
    crop = max(network.crop, 32 * round(1.25 * objects.large * image_size / 32))
    return 0 if max_zoom * image_size <= max(crop, network.max_uncropped_size) else crop


def choose_epoch_steps(config: dg.Config, records: list[Record]) -> int:
    sizes = np.array([np.multiply(record.size, config.get_scale(record.size, record.domain)) for record in records])
    crop_areas = np.minimum(sizes, config.crop or math.inf).prod(1)
    one_pass = (sizes.prod(1) / crop_areas).sum() / config.batch_size / dg.get_world_size()  # over every pixel
    if config.fine_tunes:
        steps = np.clip(2 * STEPS_PER_IMAGE * len(records), MIN_FINE_TUNING_STEPS, MAX_STEPS)
    elif config.size == "full":
        return math.ceil(max(one_pass, MIN_FULL_EPOCH_STEPS))
    else:
        steps = np.clip(max(STEPS_PER_IMAGE * len(records), 2 * one_pass), MIN_STEPS, MAX_STEPS)
        if config.backbone:  # it costs more a step, and has less to learn
            steps /= 2
    if config.size == "small":  # large crops take longer, so there are fewer of them
        steps = min(steps, 1.5 * MAX_STEPS * 128**2 / crop_areas.mean())
    return 10 * math.ceil(steps / config.epochs / 10)


def infer_missing_settings(config: dg.Config, records: list[Record]) -> dg.Config:
    """Fill in the settings that depend on the data, and print what was chosen and why."""
    derived = tuple(name for name in ("image_size", "crop", "epoch_steps") if getattr(config, name) == FROM_DATA)
    if not derived:
        return config
    reasons = []
    unit_config = replace(config, image_size=1)  # so that sizes are fractions of the image size
    if config.image_size == FROM_DATA:
        unit_config = replace(unit_config, zooms=choose_zooms(records, unit_config))
    objects = measure_objects(records, unit_config)
    if config.image_size == FROM_DATA:
        native = float(np.median([1 / unit_config.get_scale(record.size, record.domain) for record in records]))
        size = choose_image_size(objects, native, config.size)
        config = replace(config, image_size=size, zooms=unit_config.zooms)
        before, after = objects.typical * native, objects.typical * size
        reasons.append(f"--image-size {size} (the typical object, {before:.0f} px, becomes {after:.0f})")
        reasons += [
            f"{zoom:g} times that for {domain}, whose images show more" for domain, zoom in config.zooms.items()
        ]
    if config.crop == FROM_DATA:
        crop = choose_crop(objects, config.image_size, max([1, *config.zooms.values()]), NETWORKS[config.size])
        config = replace(config, crop=crop)
        reasons.append(f"--crop {crop} (large objects reach {objects.large * config.image_size:.0f} px)")
    if config.epoch_steps == FROM_DATA:
        steps = choose_epoch_steps(config, records)
        config = replace(config, epoch_steps=steps)
        reasons.append(f"--epoch-steps {steps} (for {len(records)} images)")
    dg.log_message("From the data: " + ", ".join(reasons))
    return replace(config, derived=derived)
