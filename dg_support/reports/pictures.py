"""Draws boxes on images."""

import colorsys
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

import datasets
import dg_common as dg

type Colour = tuple[int, ...]
GREY = (160, 160, 160)
SHEET_IMAGES, SHEET_COLUMNS, SHEET_CELL = 12, 4, 404


class Mark(NamedTuple):
    box: Sequence[float]  # x1 y1 x2 y2
    colour: Colour
    caption: str = ""


def get_colour(index: int) -> Colour:
    hue = (0.87 + 0.618 * index) % 1  # the golden ratio keeps neighbours apart
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.65, 1))


def list_captions(classes: Sequence[str]) -> list[str]:
    """A single class needs no caption. Pillow's font has only ASCII, so if any name needs more, all are numbered."""
    if len(classes) == 1:
        return [""]
    if all(name.isascii() and name.isprintable() for name in classes):
        return list(classes)
    return [str(label) for label in range(1, len(classes) + 1)]


def list_legend(classes: Sequence[str]) -> list[str]:
    """Return what the numbers stand for, if the captions are numbers."""
    pairs = zip(list_captions(classes), classes, strict=True)
    return [f"{caption}: {name}" for caption, name in pairs if caption not in ("", name)]


def write_legend(directory: Path, classes: Sequence[str]) -> None:
    if lines := list_legend(classes):
        dg.write_text(directory / "legend.txt", "\n".join(lines) + "\n")


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


@lru_cache(maxsize=4096)
def draw_caption(caption: str, background: Colour, size: int) -> Image.Image:
    """Cached, because rendering text takes most of a picture's time."""
    _, _, right, bottom = load_font(size).getbbox(f" {caption} ")
    image = Image.new("RGB", (math.ceil(right), math.ceil(bottom) + 1), background)
    ImageDraw.Draw(image).text((0, 0), f" {caption} ", "black", load_font(size))
    return image


def draw_marks(image: Image.Image, marks: Iterable[Mark], side: int) -> Image.Image:
    """Return a copy of the image with the marks, and with its longer side scaled to `side`."""
    scale = side / max(image.size)
    image = image.resize(datasets.scale_size(image.size, scale))
    draw = ImageDraw.Draw(image)
    for mark in marks:
        x1, y1, x2, y2 = (float(value) * scale for value in mark.box)
        line_width = max(1, round(min(side / 260, max(x2 - x1, y2 - y1) / 16)))
        draw.rectangle((x1, y1, x2, y2), outline=mark.colour, width=line_width)
        if mark.caption:
            image.paste(draw_caption(mark.caption, mark.colour, 7 + 2 * line_width), (round(x1), round(y1)))
    return image


def save_contact_sheets(splits: datasets.Splits, directory: Path) -> None:
    """Save up to twelve images of each domain, spread over its list. Crowds are grey."""
    if directory.resolve().is_relative_to(splits.root.resolve()):
        raise dg.InputError(f"{directory} lies in the data directory {splits.root}; give another --sheets")
    directory.mkdir(parents=True, exist_ok=True)
    write_legend(directory, splits.classes)
    captions = list_captions(splits.classes)
    for number, (domain, records) in enumerate(datasets.group_by_domain(splits.records).items(), 1):
        shown = records[:: max(1, len(records) // SHEET_IMAGES)][:SHEET_IMAGES]
        sheet = Image.new(
            "RGB", (SHEET_COLUMNS * SHEET_CELL, math.ceil(len(shown) / SHEET_COLUMNS) * SHEET_CELL), "white"
        )
        for index, record in enumerate(shown):
            marks = []
            for box, name, crowd in zip(record.boxes, record.labels, record.crowd, strict=True):
                label = 0 if crowd else splits.classes.index(name)
                marks.append(Mark(box, GREY) if crowd else Mark(box, get_colour(label), captions[label]))
            row, column = divmod(index, SHEET_COLUMNS)
            picture = draw_marks(datasets.read_image(record.path), marks, SHEET_CELL - 4)
            sheet.paste(picture, (column * SHEET_CELL + 2, row * SHEET_CELL + 2))
        safe_name = re.sub(r"[^\w-]", "_", domain)[:60]
        with dg.write_atomically(directory / f"{number}-{safe_name}.jpg") as file:
            sheet.save(file, "JPEG", quality=90)
