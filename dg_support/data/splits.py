"""From the flags that name data to training, validation and test images."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

import datasets
import dg_common as dg
from datasets import ANY_CLASS, Record, Splits, count_classes

from . import classes, copies, layouts

MIN_RUN_LENGTH = 8  # validation takes neighbouring images in runs of about this many, or more


def load_any_splits(flags: Any, inherited_classes: Sequence[str] = ()) -> Splits:
    """`flags` is a Config, or datasets.py's arguments. `inherited_classes` are those of a checkpoint to train on."""
    is_built_in = flags.data in dg.BUILT_IN_SETS
    class_lists: dict[str, set[str]] = {}
    if is_built_in:
        splits = datasets.load_splits(flags.data, flags.root, flags.sources, flags.target)
    else:
        splits, class_lists = read_user_splits(flags.data, flags.root, flags.sources, flags.target)
    if flags.skip_empty:
        for records in splits.as_dict().values():
            splits.warnings["images without a box, left out"] += [str(r.path) for r in records if not r.labels]
            records[:] = [record for record in records if record.labels]
    if flags.classes:
        classes.select_classes(splits, flags.classes)
    inherited = list(dict.fromkeys(filter(None, inherited_classes)))
    indices = dg.match_class_names(inherited, splits.classes)
    if kept := [name for name, index in zip(inherited, indices, strict=True) if index is None]:
        splits.warnings["classes with no box here, which the model keeps"] = kept
        splits.classes = sorted(splits.classes + kept)
    if not splits.val:
        datasets.hold_out_scenes(splits, choose_neighbouring_scenes(splits.train))
    classes.find_unlabelled_classes(splits, class_lists, flags.classes, flags.unlabelled)
    for records, name in [(splits.train, "training"), (splits.val, "validation")]:
        counts = count_classes(records)
        if records and (absent := [label for label in splits.classes if not counts[label]]):
            splits.warnings[f"classes with no {name} box"] = absent
    return splits


def read_user_splits(
    data: str, root: str | None, sources: str | None, target: str | None
) -> tuple[Splits, dict[str, set[str]]]:
    """Return splits without leaks, and each domain's class list."""
    path = dg.expand_path(data)
    if not path.exists():
        raise dg.InputError(f"{path} does not exist; --data takes demo, gwhd, driving, urpc, a directory or a file")
    warnings: datasets.Warnings = defaultdict(list)
    directory, by_split, descriptions = layouts.read_layout(path, dg.expand_path(root) if root else None, warnings)
    class_lists = classes.merge_spellings(descriptions, warnings)
    names = sorted({label for record in descriptions for label in record.labels} - {ANY_CLASS})
    if not names:
        raise dg.InputError(f"{directory}: there are {len(descriptions)} image(s) but no box")
    named_domains = {dg.fold_case(name.strip()) for name in f"{target or ''},{sources or ''}".split(",")}
    listed_domains = {record.domain for record in by_split["train"]}
    for record in by_split.pop("unlisted"):
        if dg.fold_case(record.domain) in named_domains and (
            record.domain == target or record.domain not in listed_domains
        ):
            by_split["test"].append(record)  # the flag that names its domain decides its split
        else:
            warnings["images outside the declared splits, left out"].append(str(record.path))
    try:
        selected = datasets.select_domains(by_split, sources, target, warnings)
    except dg.InputError as error:  # the domain may be a directory that has no readable labels
        unused = "".join(f"\nNot used: {location}" for location in warnings.get("directories not used", []))
        raise dg.InputError(f"{error}{unused}") from error
    splits = Splits(
        selected["train"], selected["val"], selected["test"], names, directory, warnings, list(descriptions)
    )
    equal_files = datasets.find_equal_files(splits.records, warnings)
    datasets.remove_leaks(splits, equal_files + copies.find_copies(splits.records))
    return splits, class_lists


def check_class_flag(splits: Splits) -> None:
    """Refuse a misspelt name. This is for a flag that the user typed, not for one from a checkpoint."""
    if absent := splits.warnings.get(classes.NOT_IN_DATA):
        known = [*splits.classes, *splits.warnings.get(classes.LEFT_OUT, [])]
        raise dg.InputError(f"--classes: the data has no {', '.join(absent)}; it has {', '.join(known)}")


def choose_neighbouring_scenes(train: list[Record]) -> set[str]:
    """Return a tenth of each source in a few runs of neighbouring names, so that a video is cut at few points.

    Validation gets every class if it can, but never more than half of a class's boxes.
    """
    members = defaultdict(list)
    for record in train:
        members[record.scene].append(record)
    class_counts = {scene: count_classes(records) for scene, records in members.items()}
    budgets = {name: count // 2 for name, count in count_classes(train).items()}
    chosen: set[str] = set()

    def take_scene(scene: str) -> bool:
        if scene in chosen or any(count > budgets[name] for name, count in class_counts[scene].items()):
            return False
        for name, count in class_counts[scene].items():
            budgets[name] -= count
        chosen.add(scene)
        return True

    for records in datasets.group_by_domain(train).values():
        scenes = sorted({record.scene for record in records}, key=get_natural_key)
        scene_count = datasets.count_validation_scenes(len(scenes))
        run_count = min(4, max(1, scene_count // MIN_RUN_LENGTH))
        for run, indices in enumerate(np.array_split(np.arange(len(scenes)), run_count)):
            remaining = len(range(run, scene_count, run_count))
            for index in indices[::-1]:
                if remaining and take_scene(scenes[index]):
                    remaining -= 1
    for name in budgets:
        scenes = sorted((scene for scene in members if class_counts[scene][name]), key=get_natural_key, reverse=True)
        remaining = datasets.count_validation_scenes(len(scenes)) if chosen.isdisjoint(scenes) else 0
        for scene in scenes:
            if remaining and take_scene(scene):
                remaining -= 1
    with_boxes = [scene for scene in members if class_counts[scene]]
    if chosen.isdisjoint(with_boxes) and len(with_boxes) > 1:  # validation needs something to find
        chosen.add(with_boxes[-1])
    return chosen


def get_natural_key(name: str) -> tuple[str, str]:
    """Sort frame9 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name), name


def recover_signatures(checkpoint: dg.Json, current: Splits, data: str) -> dg.Json:
    """Add the signatures that an unfinished run or formats 1 and 2 lack, from the training data if it can be read.

    That data may be at its old path, or be the `current` data.
    """
    settings = checkpoint["settings"]
    for name, root in [(settings["data"], settings["root"]), (str(current.root), None)]:
        if checkpoint["has_own_signatures"] or (name == "gwhd" and not root and data != "gwhd"):  # no download
            continue
        try:
            splits = load_any_splits(
                dg.Config(data=name, root=root, sources=settings["sources"], target=settings["target"])
            )
        except dg.InputError:
            continue
        if checkpoint["format"] < 3 and name not in dg.PAPER_SETS:  # those chose the validation images by a hash
            sources = {*splits.train, *splits.val}
            splits.train = [record for record in splits.all_records if record in sources]
            datasets.hold_out_scenes(splits, datasets.choose_scenes_by_hash(splits.train))
        if datasets.compute_fingerprint(splits.val) == checkpoint["data"]["val"]:
            checkpoint = copies.add_signatures(checkpoint, splits.train, splits.val)
        elif name == settings["data"]:  # it has changed, so any source image may have been trained on
            checkpoint = copies.add_signatures(checkpoint, splits.train + splits.val, [])
    return checkpoint


def filter_unseen(records: list[Record], checkpoint: dg.Json, data: str) -> list[Record]:
    """Return the records that a checkpoint has not seen. Without its signatures, its sources' names decide."""
    if not checkpoint["has_own_signatures"] and data != "driving":  # whose test images are never trained on
        sources = set(map(dg.fold_case, checkpoint["domains"]))
        records = [record for record in records if dg.fold_case(record.domain) not in sources]
    return copies.drop_copies(records, checkpoint["seen"], checkpoint["seen_paths"])
