"""Class names across sites: their spellings, --classes, the classes that a site does not label, and left and right."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import datasets
import dg_common as dg
from datasets import ANY_CLASS, Splits, Warnings

from .layouts import list_words
from .records import Descriptions

NOT_IN_DATA = "names in --classes that the data lacks"
LEFT_OUT = "classes left out by --classes"


def merge_spellings(descriptions: Descriptions, warnings: Warnings) -> dict[str, set[str]]:
    """Give each class its first spelling, unless one file lists both. Return the class list of each domain with one."""
    names_by_file: dict[object, set[str]] = defaultdict(set)
    for record, annotations in descriptions.items():
        record.labels = [unicodedata.normalize("NFC", label) for label in record.labels]
        names_by_file[annotations[0].class_list or annotations[0].file].update(record.labels, annotations[0].class_list)
    distinct_keys = set()
    for names in names_by_file.values():
        keys = [dg.get_class_key(name) for name in {unicodedata.normalize("NFC", name) for name in names}]
        distinct_keys |= {key for key in keys if keys.count(key) > 1}
    first_spellings: dict[str, str] = {}
    merged: dict[str, str] = {}

    def merge_spelling(name: str) -> str:
        key = dg.get_class_key(name)
        return unicodedata.normalize("NFC", name) if key in distinct_keys else first_spellings.setdefault(key, name)

    for record in descriptions:
        spellings = {label: merge_spelling(label) for label in dict.fromkeys(record.labels)}
        merged |= {label: spelling for label, spelling in spellings.items() if label != spelling}
        record.labels = [spellings[label] for label in record.labels]
    if merged:
        warnings["class names merged with another file's spelling"] += [f"{old} = {new}" for old, new in merged.items()]
    class_lists = defaultdict(set)
    for record, annotations in descriptions.items():
        class_lists[record.domain].add(annotations[0].class_list)
    return {
        domain: {merge_spelling(name) for names in lists for name in names}
        for domain, lists in class_lists.items()
        if all(lists)
    }


def parse_class_flag(text: str) -> list[tuple[str, str]]:
    """Return --classes as pairs of (name in the data, name to use). NAME stands for NAME=NAME."""
    entries = [entry.partition("=") for entry in text.split(",") if entry.strip()]
    return [(old.strip(), (new if equals else old).strip()) for old, equals, new in entries]


def rename_classes(names: Sequence[str], flag: str | None) -> list[str]:
    """Return what --classes makes of each name. A class that it leaves out becomes ""."""
    pairs = parse_class_flag(flag or "*")
    spellings = {dg.get_class_key(new): new for old, new in pairs if old != new}
    pairs = [(old, spellings.get(dg.get_class_key(new), new)) for old, new in pairs]
    rules = {new: new for _, new in pairs if new} | dict(pairs)
    targets = list(rules.values())
    indices = dg.match_class_names(names, list(rules))
    return [
        (name if "*" in rules else "") if index is None else targets[index]
        for name, index in zip(names, indices, strict=True)
    ]


def rename_checkpoint_classes(checkpoint: dg.Json, flag: str | None) -> list[str]:
    """The flag that a checkpoint was trained with has been applied to its names already."""
    return rename_classes(checkpoint["classes"], None if flag == checkpoint["settings"]["classes"] else flag)


def select_classes(splits: Splits, flag: str) -> None:
    """Rename the boxes as --classes says, and drop those of the classes that it leaves out."""
    present = set(map(dg.get_class_key, [*splits.classes, "*"]))
    if absent := [old for old, _ in parse_class_flag(flag) if dg.get_class_key(old) not in present]:
        splits.warnings[NOT_IN_DATA] = absent
    new_names = dict(zip(splits.classes, rename_classes(splits.classes, flag), strict=True))
    if not any(new_names.values()):
        raise dg.InputError(f"--classes {flag} leaves no class; the data has {', '.join(splits.classes)}")
    if dropped := [name for name, new in new_names.items() if not new]:
        splits.warnings[LEFT_OUT] = dropped
    for record in splits.all_records:
        record.labels = [new_names.get(label, label) for label in record.labels]
        record.keep_objects([row for row, label in enumerate(record.labels) if label])
    splits.classes = sorted(set(new_names.values()) - {"", ANY_CLASS})


def find_unlabelled_classes(
    splits: Splits, class_lists: dict[str, set[str]], class_flag: str | None, flag: str | None
) -> None:
    """A domain does not label a class if its own class list lacks it, or if --unlabelled (`flag`) says so."""
    unlabelled = defaultdict(set)
    for domain, names in class_lists.items():
        indices = dg.match_class_names(splits.classes, sorted(set(rename_classes(sorted(names), class_flag))))
        unlabelled[domain] = {name for name, index in zip(splits.classes, indices, strict=True) if index is None}
    domains = list(datasets.group_by_domain(splits.all_records))
    for entry in filter(None, map(str.strip, (flag or "").split(","))):
        domain_name, _, name = entry.partition(":")
        (index,) = dg.match_class_names([name.strip()], splits.classes)
        if index is None:
            raise dg.InputError(f"--unlabelled {entry}: expected DOMAIN:CLASS, with one of {', '.join(splits.classes)}")
        for domain in datasets.parse_domain_names("--unlabelled", domain_name, domains):
            unlabelled[domain].add(splits.classes[index])
    splits.unlabelled = {domain: sorted(names) for domain, names in unlabelled.items() if names}
    for domain, records in datasets.group_by_domain(splits.records).items():
        counts = datasets.count_classes(records)
        for name in splits.classes:
            if name in unlabelled[domain]:
                splits.warnings["classes that a domain does not label, so not scored there"].append(
                    f"{name} in {domain}"
                )
            elif not counts[name]:
                description = "classes with no box in a domain, taken as absent (else give --unlabelled DOMAIN:CLASS)"
                splits.warnings[description].append(f"{name} in {domain}")


def find_sided_classes(classes: Sequence[str]) -> list[str]:
    """Return the names with the word left or right, and pairs that differ only in an L or R."""
    words = {name: list_words(name) for name in classes}
    by_letter = defaultdict(list)
    for name in classes:
        by_letter[re.sub(r"(?<![^\W\d_])[lr](?![^\W\d_])", "*", name.lower())].append(name)
    paired = {name for key, names in by_letter.items() if "*" in key and len(names) > 1 for name in names}
    return [name for name in classes if name in paired or {"left", "right"} & set(words[name])]
