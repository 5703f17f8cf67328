"""Layouts, splits and leaks."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

import datasets
import dg_common as dg
import dg_fcos
import dg_yolov3
from datasets import count_classes
from dg_support.data import copies
from test_dg import count_warnings, list_all_objects, require_module, write_file, write_image
from tests.helpers import build_empty_record, build_voc, load_splits, write_yolo_domain


def list_sources(data):
    return data.train + data.val


def count_images(data):
    return {
        split: {domain: entry["images"] for domain, entry in domains.items()}
        for split, domains in datasets.count_annotations(data).items()
    }


def test_export_is_one_domain_with_its_splits(tmp_path, capsys):
    require_module("yaml")
    for split, images in [("train", 4), ("valid", 2), ("test", 3)]:
        write_yolo_domain(tmp_path / "pods" / split, images)
    write_file(
        tmp_path / "pods/data.yaml",
        "train: ../train/images\nval: /home/x/valid/images\ntest: ../test/images\nnames: [ear, weed]",
    )
    (tmp_path / "pods/train/loop").symlink_to(tmp_path)
    for name in ("pods", "pods/data.yaml"):
        assert count_images(load_splits(tmp_path / name)) == {
            "train": {"pods": 4},
            "val": {"pods": 2},
            "test": {"pods": 3},
        }
    flags = ["--data", tmp_path / "pods", "--size", "small", "--weights", "none", "--max-steps", "1"]
    with pytest.raises(SystemExit, match="only source domain"):
        dg_yolov3.main([*flags, "--method", "dg", "--out", tmp_path / "run"])
    dg_yolov3.main([*flags, "--out", tmp_path / "run"])
    assert "trains the baseline" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/metrics.json").read_text())["images"] == {"pods": 3}


def test_domains_under_images_and_yaml_lists(tmp_path):
    require_module("yaml")
    for domain in ("north", "south", "coast"):
        for number in range(3):
            write_image(tmp_path / f"images/{domain}/{number}.png")
            write_file(tmp_path / f"labels/{domain}/{number}.txt", "0 .5 .5 .2 .2")
    write_file(tmp_path / "classes.txt", "ear")
    expected = {"train": {"north": 2, "south": 2}, "val": {"north": 1, "south": 1}, "test": {"coast": 3}}
    assert count_images(load_splits(tmp_path, target="coast")) == expected
    write_file(tmp_path / "data.yaml", "train: [images/north, images/south]\nval: held.txt\nnames: [ear]")
    write_file(tmp_path / "held.txt", "./images/coast/1.png\n")
    expected = {"train": {"north": 3, "south": 3}, "val": {"coast": 1}, "test": {}}
    assert count_images(load_splits(tmp_path / "data.yaml")) == expected


def test_test_directory_is_never_trained_on(tmp_path):
    write_yolo_domain(tmp_path / "north"), write_yolo_domain(tmp_path / "test")
    data = load_splits(tmp_path)
    assert data.domains == ["north"] and [record.path.parts[-3] for record in data.test] == ["test"] * 3


def test_validation_takes_neighbours_and_spares_only_example(tmp_path):
    write_yolo_domain(tmp_path / "a", images=40, names="ear\nweed\nrare")
    write_file(tmp_path / "a/labels/39.txt", "2 .5 .5 .2 .2")
    data = load_splits(tmp_path)
    assert [record.path.stem for record in data.val] == ["35", "36", "37", "38"]
    assert data.warnings["classes with no validation box"] == ["rare"]


def test_copies_and_missing_labels(tmp_path):
    write_yolo_domain(tmp_path / "a", images=12), write_yolo_domain(tmp_path / "b")
    for number in range(6):
        shutil.copy(tmp_path / f"a/images/{number}.png", tmp_path / f"a/images/{number + 6}.png")
    (tmp_path / "b/labels/2.txt").unlink()
    write_image(tmp_path / "b/unlabelled/9.png")
    data = load_splits(str(tmp_path), target="b")
    assert len(data.train) == 10 and len({r.path.read_bytes() for r in data.val}) == 1
    assert count_warnings(data) == {
        "images without a label file, taken as empty": 1,
        "directories not used": 1,
        "copies of another file": 6,
    }
    with pytest.raises(dg.InputError, match="--target c: no such domain; the choices are a, b"):
        load_splits(str(tmp_path), target="c")
    shutil.copy(tmp_path / "a/images/3.png", tmp_path / "b/images/0.png")
    assert not {"3", "9"} & {record.path.stem for record in list_sources(load_splits(tmp_path, target="b"))}


def test_files_with_different_ends_are_not_copies(tmp_path):
    for domain in "ab":
        write_yolo_domain(tmp_path / domain)
        (tmp_path / domain / "images/0.png").unlink()
        image = Image.new("RGB", (100, 80))
        image.putpixel((0, 0), (ord(domain), 0, 0))
        image.save(tmp_path / domain / "images/0.bmp")
    assert not load_splits(str(tmp_path), target="b").warnings


CHANGES = {
    "x.jpg": lambda image: image,
    "x.webp": lambda image: image.resize((250, 250)),
    "x.png": lambda image: image.resize((60, 48)).transpose(Image.Transpose.TRANSPOSE),
}


@pytest.mark.parametrize("name", CHANGES)
def test_reencoded_resized_or_rotated_copy_is_dropped(tmp_path, name):
    write_yolo_domain(tmp_path / "a"), write_yolo_domain(tmp_path / "b")
    CHANGES[name](Image.open(tmp_path / "b/images/1.png")).save(tmp_path / "a/images" / name)
    write_file(tmp_path / "a/labels/x.txt", "1 .2 .2 .1 .1")  # other objects: the pixels alone decide
    data = load_splits(tmp_path, target="b")
    assert len(list_sources(data)) == 3 and name in data.format_summary()
    (tmp_path / "a").rename(tmp_path / "train"), (tmp_path / "b").rename(tmp_path / "test")
    assert count_warnings(load_splits(tmp_path)) == {"train images that are in test too, not used": 1}


def test_roboflow_variants_are_copies(tmp_path):
    write_file(tmp_path / "classes.txt", "ear")
    for domain in "ab":
        for number in range(3):
            write_image(tmp_path / f"{domain}/IMG_{number}_jpg.rf.{domain}.jpg")
            write_file(
                tmp_path / f"{domain}/IMG_{number}_jpg.rf.{domain}.txt", f"0 .5 .{3 if domain == 'a' else 6} .2 .2"
            )
    assert len(load_splits(tmp_path, target="b").records) == 6
    write_file(tmp_path / "a/IMG_0_jpg.rf.a.txt", "0 .5 .6 .2 .2")
    assert len(load_splits(tmp_path, target="b").records) == 5
    (tmp_path / "a").rename(tmp_path / "train"), (tmp_path / "b").rename(tmp_path / "test")
    (tmp_path / "test/IMG_2_jpg.rf.b.jpg").unlink()
    assert count_warnings(load_splits(tmp_path))["train images that are in test too, not used"] == 2


@pytest.mark.parametrize("transposition", Image.Transpose)
def test_validation_keeps_copies_together(tmp_path, transposition):
    write_file(tmp_path / "classes.txt", "ear")
    for number in range(10):
        image = Image.open(write_image(tmp_path / f"a/{number}.png"))
        mask = Image.new("L", image.size)
        mask.paste(255, (5 + number, 10, 40, 30 + number))
        for name, view, box in [
            (number, image, mask),
            (f"z{9 - number}", image.transpose(transposition), mask.transpose(transposition)),
        ]:
            view.save(tmp_path / f"a/{name}.png")
            write_file(tmp_path / f"a/{name}.xml", build_voc(("ear", box.getbbox(), 0), size=view.size))
    assert sorted(record.path.stem for record in load_splits(tmp_path).val) in [
        [str(n), f"z{9 - n}"] for n in range(10)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_fixed_camera_frames_are_not_copies(tmp_path, seed):
    street = Image.open(write_image(tmp_path / f"fixed/camera/{seed}/street.png", (320, 240)))
    write_file(tmp_path / "data/classes.txt", "hare")
    for number in [*range(60), 107]:
        x, y = 20 + 30 * (number % 10), 20 + 30 * (number % 100 // 10)
        frame = street.copy()
        frame.paste("brown", (x - 4, y - 4, x + 4, y + 4))
        label = write_file(
            tmp_path / f"data/{'train' if number < 50 else 'test'}/{number}.txt", f"0 {x / 320} {y / 240} .025 .033"
        )
        frame.save(label.with_suffix(".png" if number < 100 else ".jpg"))
    (dropped,) = load_splits(tmp_path / "data").warnings["train images that are in test too, not used"]
    assert "train/7.png" in dropped


def test_separate_label_directory_and_system_directories(tmp_path):
    for name in ("photos/0.png", "photos/1.png", "photos/@eaDir/0.png/thumb.jpg", "#recycle/2.png"):
        write_image(tmp_path / "one" / name)
    write_file(tmp_path / "one/boxes/all.csv", "image,class,x1,y1,x2,y2\n0.png,ear,10,20,50,60\n1.png,ear,10,20,50,60")
    write_file(tmp_path / "one/photos/notes.md", ""), write_file(tmp_path / "one/config.yaml", "{{ not: [yaml")
    for name in ("one", "one/boxes/all.csv"):
        assert sorted(list_all_objects(load_splits(tmp_path / name))) == ["photos/0.png", "photos/1.png"]
    for number in range(2):
        write_file(tmp_path / f"one/annotations/{number}.xml", build_voc(("ear", (10, 20, 50, 60), 0)))
    assert count_warnings(load_splits(tmp_path / "one")) == {
        "images described twice, read once": 2,
        "hidden directories, not used": 2,
    }

    (
        write_yolo_domain(tmp_path / "two/north"),
        write_file(tmp_path / "two/scripts/run.sh", ""),
        write_file(tmp_path / "two/north/env.yml", "a: ["),
    )
    write_image(tmp_path / "two/$RECYCLE.BIN/a.png")
    assert load_splits(tmp_path / "two").domains == ["north"]


def test_yaml_with_foreign_path(tmp_path):
    require_module("yaml")
    write_yolo_domain(tmp_path / "data/train"), write_yolo_domain(tmp_path / "data/val", images=2)
    for owner in ("/Users/someone/beans/data", r"C:\beans\data"):
        write_file(tmp_path / "data.yaml", f"path: {owner}\rtrain: train/images\r\nval: val/images\nnames: [ear, weed]")
        assert [len(split) for split in load_splits(tmp_path / "data.yaml").as_dict().values()] == [3, 2, 0]


def test_blank_fields_and_flat_drawings_are_not_copies(tmp_path):
    rng, records = np.random.default_rng(0), []
    shading = 200 - np.hypot(*np.mgrid[-64:64, -64:64]) / 3
    for number in range(40):
        image = Image.fromarray((shading + rng.normal(0, 3, shading.shape)).astype(np.uint8))
        if number % 2:
            image = Image.new("RGB", (64, 64), (3 * number, 50, 50))
            image.paste("white", (16, 16, 48, 48))
        image.save(tmp_path / f"{number}.png")
        records.append(build_empty_record(tmp_path / f"{number}.png", "", {}))
    assert not copies.find_copies(records)


def test_seen_images_are_never_scored_as_test(tiny_flags, finished_run, tmp_path):
    moved = shutil.copytree(tiny_flags[1], tmp_path / "moved")
    (moved / "a").rename(moved / "renamed")
    Image.open(moved / "b/images/0.png").resize((200, 160)).save(moved / "b/images/0.png")
    write_image(moved / "b/images/new.png"), write_file(moved / "b/labels/new.txt", "0 .5 .5 .2 .2")

    def count_tested_images(*flags):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        dg_fcos.main(["--data", moved, *flags, "--out", tmp_path / "out"])
        return json.loads((tmp_path / "out/metrics.json").read_text())["images"]

    assert count_tested_images("--checkpoint", finished_run / "best.pt") == {"b": 1, "t&lt;": 3}
    tuning = ["--weights", finished_run / "best.pt", "--max-steps", "1"]
    with pytest.raises(SystemExit, match="trained on every image of the target"):
        count_tested_images(*tuning, "--target", "renamed")
    assert count_tested_images(*tuning, "--target", "b", "--sources", "t&lt;") == {"b": 1}
    shutil.copy(tmp_path / "out/best.pt", tmp_path / "child.pt")
    assert count_tested_images("--checkpoint", tmp_path / "child.pt", "--target", "b,c,renamed") == {
        "b": 1
    }  # nor what its parent saw


SPLITS = ["train"] * 8 + ["val"] * 3 + ["test"] * 3


@pytest.mark.parametrize("wrapper", ["", "export/pods"])
@pytest.mark.parametrize("source", ["directory", "directory suffix", "label file", "list", "column", "yaml"])
def test_declared_splits_are_read_from_every_source(tmp_path, source, wrapper):
    root, tables, lists = tmp_path / wrapper, defaultdict(list), defaultdict(list)
    for number, split in enumerate(SPLITS):
        name = {"directory": f"{split}/images", "directory suffix": f"{split}_images"}.get(
            source, "images"
        ) + f"/{number}.png"
        write_image(root / name)
        tables[f"{split}_labels.csv" if source == "label file" else "labels.csv"].append(
            f"{name},ear,10,20,50,60,{split}"
        )
        lists[f"{split}.txt" if source == "list" else f"part{SPLITS.index(split)}.txt"].append(name)
    for name, rows in tables.items():
        rows = ["file,class,x1,y1,x2,y2,split", *rows]
        write_file(root / name, "\n".join(row if source == "column" else row.rpartition(",")[0] for row in rows))
    for name, lines in lists.items() if source in ("list", "yaml") else []:
        write_file(root / name, "\n".join(lines))
    if source == "yaml":
        require_module("yaml")
        write_file(root / "data.yaml", "train: part0.txt\nval: part8.txt\ntest: part11.txt\nnames: [ear]")
    write_image(root / "runs/detect/train/results.png")
    data = load_splits(tmp_path)
    assert {int(r.path.stem): split for split, records in data.as_dict().items() for r in records} == dict(
        enumerate(SPLITS)
    )
    assert len({record.domain for record in data.records}) == 1
    assert "runs: 1 file(s)" in data.format_summary()


def test_disagreeing_split_sources_are_both_named(tmp_path):
    write_yolo_domain(tmp_path / "train"), write_file(tmp_path / "test.txt", "train/images/1.png")
    with pytest.raises(dg.InputError, match=r"1\.png is train by the directory .*train, but test by .*test\.txt"):
        load_splits(tmp_path)


def test_validation_has_every_class_with_enough_images(tmp_path):
    write_yolo_domain(tmp_path / "a", images=40)
    for number in range(40):
        write_file(tmp_path / f"a/labels/{number}.txt", f"{number // 20} .5 .5 .2 .2")
    assert count_classes(load_splits(tmp_path).val).keys() == {"ear", "weed"}
