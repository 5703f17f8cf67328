"""Reads Pascal VOC XML."""

from pathlib import Path
from xml.etree import ElementTree

from datasets import Shape, Warnings
from dg_common import InputError, name_errors

from .shapes import Annotation, enclose_rotated_box, order_corners, parse_number


def read_voc(path: Path, warnings: Warnings) -> Annotation | None:
    """Return None for XML of another kind, such as the files that GIS programs leave beside images."""
    content = path.read_bytes()
    if b"<annotation" not in content.replace(b"\0", b""):
        return None
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        if isinstance(error, ElementTree.ParseError) and content == content.decode(errors="ignore").encode():
            raise InputError(f"{path}: the XML is malformed ({error})") from error
        raise InputError(f"{path}: the text is not UTF-8; save it, and declare it, with that encoding") from error
    if root.tag != "annotation":
        return None

    shapes = []
    for row, entry in enumerate(root.findall("object"), 1):
        location = f"{path}, object {row}"
        with name_errors(location):
            shapes.append(read_object(entry, location, warnings))
    with name_errors(path):
        width, height = (parse_number((root.findtext(f"size/{s}") or "").strip() or 0, s) for s in ("width", "height"))
    return Annotation(path, str(path), (path.stem, root.findtext("filename") or path.stem), shapes, (width, height))


def read_object(entry: ElementTree.Element, location: str, warnings: Warnings) -> Shape:
    if entry.find("bndbox") is None:
        tags = ", ".join(f"<{child.tag}>" for child in entry if len(child))
        raise ValueError(f"it has {tags or 'no shape'} in place of <bndbox>; export upright boxes")
    corners = [parse_number(entry.findtext(f"bndbox/{corner}"), corner) for corner in ("xmin", "ymin", "xmax", "ymax")]
    attributes = {item.findtext("name"): item.findtext("value") for item in entry.findall("attributes/attribute")}
    box = enclose_rotated_box(
        order_corners(corners, location, warnings), parse_number(attributes.get("rotation") or 0, "rotation")
    )
    difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Shape(entry.findtext("name") or "", box, difficult=difficult)
