"""Image files beyond the paper's: other suffixes, 16 bits, TIFF's layouts and pages, and unterminated JPEG."""

import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

READABLE_SUFFIXES = [".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif"]
READABLE_SUFFIXES += [".gif", ".jp2", ".ppm", ".pgm", ".pnm", ".tga"]
# Pillow alone cannot read these. They count as images so that they are named, not ignored.
UNREADABLE_SUFFIXES = [".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".czi", ".nd2"]
IMAGE_SUFFIXES = (*READABLE_SUFFIXES, *UNREADABLE_SUFFIXES)
VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".m4v", ".webm", ".mpg", ".wmv", ".mts")
VIDEO_ADVICE = "Videos are not read; extract their frames, as with: ffmpeg -i VIDEO -vf fps=1 frame%05d.jpg"
GDAL_NODATA = 42113  # a TIFF tag
RANGE_PERCENTILES = (0.5, 99.5)  # of a 16-bit image; hot pixels and glints lie outside them


def filter_by_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def make_bands_error(tags: Mapping[int, Any]) -> ValueError:
    layout = ", stored band by band" if tags.get(Tag.PlanarConfiguration) == 2 else ""
    return ValueError(
        f"it has {tags[Tag.SamplesPerPixel]} bands of {tags[Tag.BitsPerSample][0]} bits{layout}. We read grey images, "
        "and RGB with the colours interleaved: gdal_translate -b 1 -b 2 -b 3 -co PHOTOMETRIC=RGB -co INTERLEAVE=PIXEL"
    )


def iterate_tiff_tags(file: IO[bytes]) -> Iterator[Mapping[int, Any]]:
    """Yield the tags of each frame of a TIFF, also of those that Pillow cannot decode. Other files have none."""
    file.seek(0)
    header = file.read(16)
    if header[:4] in TiffImagePlugin.PREFIXES:
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2] == 43 else header[:8])  # 43 is BigTIFF
        offsets = set()
        while tags.next and tags.next not in offsets:
            offsets.add(tags.next)
            file.seek(tags.next)
            tags.load(file)
            yield tags


def check_tiff_header(file: IO[bytes]) -> None:
    """For a file that Pillow cannot open: name its bands, if it is a TIFF."""
    if Tag.SamplesPerPixel in (tags := next(iterate_tiff_tags(file), {})):
        raise make_bands_error(tags)


def check_tiff_layout(image: Image.Image) -> None:
    """Refuse 16-bit colours that are stored band by band, which Pillow would scramble."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(Tag.PlanarConfiguration) == 2 and image.mode[:3] == "RGB" and tags[Tag.BitsPerSample][0] > 8:
        raise make_bands_error(tags)


def list_pages(image: Any) -> list[int]:
    """Return the frames that are images of their own, unlike a TIFF's overviews and masks or a phone's depth maps."""
    if image.format == "GIF":
        return list(range(image.n_frames))
    subfile_types = [tags.get(Tag.NewSubfileType, 0) for tags in iterate_tiff_tags(image.fp)]
    return [frame for frame, subfile_type in enumerate(subfile_types) if not subfile_type & 0b101] or [0]


def convert_to_eight_bits(image: Any) -> Image.Image:
    """Cameras put up to 14 bits in a 16-bit file. Thermal ones use a narrow part of those, which is stretched."""
    check_tiff_layout(image)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range; save it with 8 or 16 bits")
    nodata = float(getattr(image, "tag_v2", {}).get(GDAL_NODATA, 2**16 - 1))
    pixels = np.asarray(image) if image.mode.startswith("I") else read_sixteen_bit_colours(image)
    if pixels.ndim == 3 and pixels.shape[2] == 4:  # transparent pixels become 0, which is not measured
        pixels = pixels[..., :3] * (pixels[..., 3:] > 0)
    values = pixels[(pixels != nodata) & (pixels != 2**16 - 1) & (pixels != 0)]
    low, high = np.percentile(values if values.size else pixels, RANGE_PERCENTILES, method="nearest").tolist()
    bits = max(8, high.bit_length()) if high < 2**14 else 16
    step = 2 ** (bits - 8)
    if low < 0 or high >= 2**16 or (bits > 8 and 0 < high - low < 32 * step):
        pixels = (pixels.astype(np.float32) - low) * (255 / max(1, high - low))
    else:
        pixels = pixels // step
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def read_sixteen_bit_colours(image: Any) -> np.ndarray:
    """Pillow keeps each value's high byte. Given the opposite byte order, it decodes the low one."""
    image.fp.seek(0)
    twin: Any = Image.open(image.fp)
    twin.seek(image.tell())
    for index, tile in enumerate(twin.tile):
        layout, *others = tile.args if isinstance(tile.args, tuple) else [tile.args]
        swapped = layout[:-1] + ("L" if layout.endswith("B") else "B")
        twin.tile[index] = tile._replace(args=(swapped, *others) if isinstance(tile.args, tuple) else swapped)
    return np.asarray(twin) + 256 * np.asarray(image).astype(np.uint16)


def decode_unterminated_jpeg(image: Any) -> Image.Image:
    """Some cameras omit the last few bytes. What is missing decodes as grey, and may only be the last block."""
    image.fp.seek(0)
    terminated = Image.open(io.BytesIO(image.fp.read() + b"\xff\xd9")).convert("RGB")
    grey_count = (np.asarray(terminated)[-1] == 128).all(1).sum()
    if image.info.get("progressive") or grey_count > max(16, 0.05 * terminated.width):
        raise ValueError("the file is truncated; replace or remove it")
    return terminated
