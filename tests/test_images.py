"""Decoding, cropping and augmenting images."""

import json
import os
import struct
import zlib
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx

import datasets
import dg_common as dg
from dg_support import augment
from dg_support.images import list_pages
from test_dg import load_batches, write_file, write_image
from tests.helpers import build_empty_record, load_splits, write_yolo_domain


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation(tmp_path, suffix):
    image, exif = Image.new("L" if suffix == "tif" else "RGB", (64, 32)), Image.Exif()
    image.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6  # shown turned clockwise, so the white left half is the top
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    pixels = np.array(datasets.read_image(path))
    warnings = defaultdict(list)
    assert build_empty_record(path, "", warnings).size == (32, 64) and pixels.shape == (64, 32, 3)
    assert pixels[:24].min() > 240 and pixels[40:].max() < 15 and len(warnings) == 1


def test_image_modes_and_limits(tmp_path, capsys):
    grey = Image.new("L", (4, 4), 102)
    for image in [
        grey,
        *map(grey.convert, ("P", "LA", "RGBA")),
        Image.fromarray(np.full((4, 4), 102 * 257, np.uint16)),
    ]:
        image.save(tmp_path / "a.png")
        assert np.array_equal(datasets.read_image(tmp_path / "a.png"), np.full((4, 4, 3), 102))
    for side in (50000, 60000):
        (tmp_path / "huge.bmp").write_bytes(b"BM" + struct.pack("<IIIIiiHH24x", 0, 0, 54, 40, side, side, 1, 24))
        with pytest.raises(dg.InputError, match=r"huge\.bmp.*tiles"):
            build_empty_record(tmp_path / "huge.bmp", "", {})
    write_yolo_domain(tmp_path / "data/a")
    datasets.main(["--data", str(tmp_path / "data"), "--json", "--verify", "--sheets", str(tmp_path / "sheets")])
    assert json.loads(capsys.readouterr().out)["train"] == {"a": {"images": 2, "boxes": {"ear": 2, "weed": 2}}}
    assert Image.open(tmp_path / "sheets/1-a.jpg").size == (1616, 404)
    os.truncate(tmp_path / "data/a/images/1.png", 500)
    with pytest.raises(SystemExit, match=r"1\.png: cannot read"):
        datasets.main(["--data", str(tmp_path / "data"), "--verify"])


def test_twelve_bit_and_thermal_ranges(tmp_path):
    eight_bits = np.arange(16, 256, 15, dtype=np.uint16).reshape(4, 4)

    def build_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + (row * 16).repeat(3).astype(">u2").tobytes() for row in eight_bits)
    header = build_chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0))
    (tmp_path / "rgb.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + build_chunk(b"IDAT", zlib.compress(rows)) + build_chunk(b"IEND", b"")
    )
    Image.fromarray(eight_bits * 16).save(tmp_path / "grey.tif")
    for name in ("rgb.png", "grey.tif"):
        assert np.array_equal(np.array(datasets.read_image(tmp_path / name))[..., 1], eight_bits)
    Image.fromarray(eight_bits + 7200).save(tmp_path / "thermal.tif")
    assert np.ptp(datasets.read_image(tmp_path / "thermal.tif")) >= 254


@pytest.mark.parametrize("defect", ["hot pixel", "border of 65535", "tagged border", "dead pixel in a thermal image"])
def test_outliers_do_not_set_range(tmp_path, defect):
    clean = np.kron(np.random.default_rng(0).integers(320, 1900, (8, 8)), np.ones((8, 8))).astype(np.uint16)
    if "thermal" in defect:
        clean = 7000 + clean // 10
    defective = clean.copy()
    if "border" in defect:
        defective[:4] = 65535 if "65535" in defect else 32767
    else:
        defective[1, 1] = 3 if "dead" in defect else 60000
    Image.fromarray(clean).save(tmp_path / "clean.tif")
    Image.fromarray(defective).save(tmp_path / "flawed.tif", tiffinfo={42113: "32767"} if "tagged" in defect else {})
    clean, defective = (np.array(datasets.read_image(tmp_path / f"{name}.tif"))[4:] for name in ("clean", "flawed"))
    assert np.array_equal(clean, defective) and np.ptp(clean) > 150


def write_tiff(path, *pages):
    """A TIFF of 4x4 black pages, each given by the tags in which it differs from an 8-bit grey one."""
    content = bytearray(b"II*\0\x08\x01\0\0" + bytes(256))
    for number, changes in enumerate(pages, 1):
        tags = sorted(({256: 4, 257: 4, 258: 8, 262: 1, 273: 8, 277: 1, 278: 4, 279: 256} | changes).items())
        content += struct.pack("<H", len(tags)) + b"".join(
            struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags
        )
        content += struct.pack("<I", len(content) + 4 if number < len(pages) else 0)
    path.write_bytes(content)
    return path


def test_tiff_pages_and_unreadable_bands(tmp_path):
    with datasets.open_image(write_tiff(tmp_path / "a.tif", {}, {254: 1}, {254: 4}, {254: 2})) as image:
        assert list_pages(image) == [0, 3]
    for tags, cause in [
        ({258: 16, 262: 2, 277: 3, 284: 2}, "3 bands of 16 bits, stored band"),
        ({258: 16, 277: 5}, "5 bands of 16"),
    ]:
        with pytest.raises(dg.InputError, match=rf"a\.tif.*{cause}"):
            datasets.read_image(write_tiff(tmp_path / "a.tif", tags))


def test_command_accepts_200_megapixels(tmp_path, capsys):
    Image.new("1", (16320, 12240)).save(write_file(tmp_path / "big.png", ""))
    with dg.exit_on_error():
        assert build_empty_record(tmp_path / "big.png", "", {}).size == (16320, 12240)


def test_unterminated_and_truncated_jpeg(tmp_path):
    path = write_image(tmp_path / "a.jpg")
    whole = np.array(datasets.read_image(path))
    os.truncate(path, path.stat().st_size - 7)
    assert np.array_equal(np.array(datasets.read_image(path))[:60], whole[:60])
    os.truncate(path, path.stat().st_size * 3 // 4)
    with pytest.raises(dg.InputError, match=r"a\.jpg.*truncated"):
        datasets.read_image(path)


def build_single_image_splits(directory, size, *boxes):
    """White objects on black. The last box is a red crowd."""
    image = Image.new("RGB", size)
    image.paste("red", boxes[-1])
    image.paste("white", boxes[0])
    image.save(directory / "a.png")
    record = build_empty_record(directory / "a.png", "north", {})
    record.boxes, record.labels, record.crowd = np.float32(boxes), ["a", "a"], np.array([False, True])
    return datasets.Splits([record], [], [], ["a"], directory)


@pytest.mark.parametrize("image_size", [90, 200])
@pytest.mark.parametrize("recipe", ["paper", "strong"])
def test_boxes_follow_pixels_and_crowds_are_erased(tmp_path, monkeypatch, recipe, image_size):
    monkeypatch.setattr(augment, "restyle_pixels", lambda image, rng: image)
    data = build_single_image_splits(tmp_path, (200, 120), (30, 20, 70, 50), (20, 10, 150, 100))
    ((images, targets),) = load_batches(data, 1, image_size=image_size, crop=64, batch_size=60, recipe=recipe)
    assert set((targets.labels > 0).sum(1).tolist()) == {0, 1}
    for image, boxes, labels in zip(images / 255, targets.boxes, targets.labels, strict=True):
        assert (image[0] - image[1] > 0.6).float().mean() < 0.03  # but for the edge of the object
        for box in boxes[labels > 0]:
            ys, xs = np.nonzero(image[1].numpy() > 0.5)
            assert box.tolist() == approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1.5)


def test_crops_find_sparse_object(tmp_path):
    data = build_single_image_splits(tmp_path, (2000, 1500), (900, 700, 910, 710), (0, 0, 5, 5))
    (batch,) = load_batches(data, 1, image_size=3000, crop=128, batch_size=60)
    assert 20 < (batch.targets.labels > 0).sum() < 40


def test_strong_recipe_is_seeded():
    data = load_splits("demo")
    (plain,), (strong,), (threaded,) = (
        load_batches(data, 1, crop=64, batch_size=48, **options)
        for options in ({}, {"recipe": "strong", "workers": 0}, {"recipe": "strong", "workers": 3})
    )
    assert torch.equal(strong.images, threaded.images) and not torch.equal(strong.images, plain.images)
    pixels = plain.images[0].numpy()
    restyled = [augment.restyle_pixels(pixels, np.random.default_rng(seed)) for seed in range(60)]
    correlations = [np.corrcoef(pixels.mean(0).flatten(), x.mean(0).flatten())[0, 1] for x in restyled]
    assert min(correlations) < -0.8 and np.median(correlations) > 0.8


def test_transparent_pixels_are_hidden(tmp_path):
    image = Image.new("RGBA", (8, 8), (90, 110, 80, 255))
    image.paste((255, 0, 0, 0), (0, 0, 4, 4))
    image.save(tmp_path / "a.png")
    assert np.ptp(datasets.read_image(tmp_path / "a.png"), axis=(0, 1)).max() <= 1


def test_png_orientation_after_the_pixels_applies_to_labels_and_pixels_alike(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = write_image(tmp_path / "a.png", exif=exif).read_bytes()
    start = content.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(content[start : start + 4])
    (tmp_path / "a.png").write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert build_empty_record(tmp_path / "a.png").size == datasets.read_image(tmp_path / "a.png").size
