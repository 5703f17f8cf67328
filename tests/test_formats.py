"""The user's label files, as tools export them and people save them."""

import contextlib
import io
import math
import os
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import datasets
import dg_common as dg
import evaluate
from datasets import count_classes
from evaluate import CountingRule, Matches, compute_metrics, concatenate_boxes
from test_dg import (
    build_coco,
    count_warnings,
    list_all_objects,
    require_module,
    write_file,
    write_image,
)
from tests.helpers import (
    build_voc,
    list_files,
    load_splits,
    write_yolo_domain,
)


def test_formats_give_equal_boxes_and_classes(tmp_path):
    require_module("yaml")
    rows = [(0, 7, [10, 20, 40, 40]), (0, 2, [55, 24, 30, 32])]
    for directory, annotations, name, image in [
        ("roboflow_coco", "train/_annotations.coco.json", "a_jpg.rf.1.jpg", "train/a_jpg.rf.1.jpg"),
        ("cvat_coco", "annotations/instances_default.json", "a.jpg", "images/default/a.jpg"),
        ("studio_coco", "result.json", "..\\..\\upload\\3\\a.jpg", "images/a.jpg"),
    ]:
        write_file(tmp_path / directory / annotations, build_coco([name], rows, {0: "parent", 2: "weed", 7: "ear"}))
        write_image(tmp_path / directory / image)
    xml, text = build_voc(("Ear", (10, 20, 50.0, 60), 0), ("weed", (55, 24, 85, 56), "")), "1 .3 .5 .4 .5\r\n\r\n"
    text += "0 0.55 0.3 0.85 0.3 0.7 0.7"  # a polygon
    for label, content, image in [
        ("voc/Annotations/a.xml", xml, "voc/JPEGImages/a.JPG"),
        ("ultralytics/labels/train/a.txt", text, "ultralytics/images/train/a.png"),
        ("ultralytics/labels/val/a.txt", text, "ultralytics/images/val/a.png"),
        ("x_cvat_yolo/obj_train_data/a.b.txt", "\ufeff" + text, "x_cvat_yolo/obj_train_data/a.b.jpg"),
    ]:
        write_file(tmp_path / label, content)
        write_image(tmp_path / image)
    write_file(tmp_path / "voc/ImageSets/Main/a.txt", "a"), write_file(tmp_path / "voc/labelmap.txt", "ear:0,0,0::")
    (
        write_file(tmp_path / "ultralytics/data.yaml", "names:\n  1: ear\n  0: weed\n"),
        write_file(tmp_path / "ultralytics/._a.txt", "x"),
    )
    (
        write_file(tmp_path / "x_cvat_yolo/obj.names", "weed\r\near\r\n"),
        write_file(tmp_path / "x_cvat_yolo/train.txt", "data/a.b.jpg"),
    )
    before = list_files(tmp_path)
    data = load_splits(str(tmp_path), target="voc,cvat_coco")
    assert data.classes == ["ear", "weed"] and len(data.test) == 2 and "Ear = ear" in data.format_summary()
    assert list(list_all_objects(data).values()) == [[("ear", 10, 20, 50, 60), ("weed", 55, 24, 85, 56)]] * 7
    assert list_files(tmp_path) == before


TABLE = "image_name,BoxesString,domain,labels\na.png,1 2 30 40;5 6 70 80,Liège,ear;weed\nb.png,no_box,Liège,\n"


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (TABLE.encode("utf-8-sig"), None),
        (TABLE.replace("\n", "\r\n\r\n,,,\r\n").encode(), None),
        (TABLE.replace("image_name,BoxesString", " IMAGE_NAME, boxesstring").replace(";", "; ").encode(), None),
        (TABLE.replace("labels", "Label").encode(), None),
        (TABLE.replace(",", "\t").encode(), None),
        (("Plots, 2026\n\n" + TABLE.replace("labels", "classes")).encode(), None),
        (TABLE.replace("image_name", "plot").encode(), "header must be"),
        (TABLE.replace("1 2 30 40;5 6 70 80", ".1 .2 .3 .4;.5 .6 .7 .8").encode(), "line 2: the boxes are fractions"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE.encode("cp1252"), "not UTF-8"),
        (TABLE.replace("30", "nan").encode(), "line 2: box 1.*not finite"),
        (TABLE.replace("70", "4").encode(), "line 2: box 2.*negative size"),
        (TABLE.replace("30 ", "").encode(), "line 2: each box needs four"),
        (TABLE.replace("30", "30,5").encode(), "line 2: 5 cells"),
        (TABLE.replace("no_box", "").encode(), "line 3: a cell is empty"),
        (TABLE.replace(";weed", "").encode(), "line 2: 2 boxes but 1 labels"),
        (TABLE.replace("b.png", "a.png").encode(), "already described by"),
    ],
)
def test_csv_variants(tmp_path, content, error):
    write_image(tmp_path / "images/a.png"), write_image(tmp_path / "images/b.png")
    (tmp_path / "boxes.csv").write_bytes(content)
    with pytest.raises(dg.InputError, match=rf"boxes\.csv.*{error}") if error else contextlib.nullcontext():
        data = load_splits(str(tmp_path / "boxes.csv"))
        assert data.domains == ["Liège"]
        assert list_all_objects(data) == {
            "images/a.png": [("ear", 1, 2, 30, 40), ("weed", 5, 6, 70, 80)],
            "images/b.png": [],
        }


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"a/labels/1.txt": "\n0 30 40 10 10"}, r"1\.txt, line 2: .*not pixels"),
        ({"a/labels/1.txt": "0 nan .5 .1 .1"}, r"1\.txt, line 1: .*not finite"),
        ({"a/labels/1.txt": "2 .5 .5 .1 .1"}, r"1\.txt, line 1: class 2"),
        ({"a/labels/1.txt": "0 .5 .5 .1"}, r"1\.txt, line 1: expected"),
        ({"a/labels/1.txt": "0 .8 .8 .2 .2 .75 .75 .85 .85"}, r"1\.txt, line 1: .*kpt_shape"),
        ({"a/labels/classes.txt": "weed\near"}, r"labels.classes\.txt disagrees with .*a.classes\.txt"),
        ({"c/1.png": None, "c/1.xml": build_voc(("ear", (1, 2, 3, 4), 0)).replace("bndbox", "robndbox")}, "<robndbox>"),
        ({"c/1.png": None, "c/1.xml": '<?xml version="1.0" encoding="gb2312"?>' + build_voc()}, "not UTF-8"),
        ({"c/1.png": None, "c/c.json": build_coco(["1.png"], [(0, 1, [1, 1, 5, 5, 0])], {1: "a"})}, "four numbers"),
        ({"c/1.png": None, "c/c.json": build_coco(["1.png"], [(0, 1, [50, 40, 90, 70])] * 2, {1: "a"})}, "corners"),
        ({"c/1.png": None, "c/c.json": build_coco(["1.png"], [(0, 1, {"x": 1})], {1: "a"})}, "four numbers"),
        ({"c/1.png": None, "c/c.json": build_coco(["1.png"], [(0, 1, [0.1, 0.1, 0.5, 0.5])], {1: "a"})}, "fractions"),
        ({"a/labels/1.txt": "0 0,5 0,5 0,1 0,1"}, r"1\.txt, line 1: .*'0,5'"),
        ({"a/obj.names": "weed\near"}, "disagrees"),
        ({"a/images/1.png": "text"}, r"1\.png: cannot read the image"),
        ({"a/images/1.jpg": None}, r"1\.jpg or .*1\.png"),
        ({"a/1.xml": build_voc()}, "already described by"),
        ({"a/labels/1.txt": "ear 10 20 50 60"}, r"1\.txt, line 1: .*export the labels as COCO"),
        ({"a/labels/1.txt": "0 .5 .5 .6 .1 90"}, r"1\.txt, line 1: .*could be an angle"),
        ({"a/labels/1.txt": "0 .5 .5 .6 .1 -0.7"}, r"1\.txt, line 1: .*could be an angle"),
        ({"c/1.png": None, "c/b.csv": "file,organ,x1,y1,x2,y2\n1.png,a,1,1,5,5\n1.png,b,6,6,9,9"}, "organ could hold"),
        ({"c/1.png": None, "c/c.json": build_coco(["1.png"], [(0, 1, [1, 1, 5, 5])], {1: None})}, "no class name"),
        ({"c/1.png": None, "c/1.txt": "0 .5 .5 .1 .1"}, r"1\.txt: YOLO labels need class names"),
        ({"c/1.png": None, "c/1.xml": "<annotation>"}, r"1\.xml: the XML is malformed .*line 1"),
        ({"c/1.png": None, "c/1.xml": build_voc(("ear", (1, 2, "", 4), 0))}, r"1\.xml, object 1"),
        ({"c/1.png": None, "c/1.xml": build_voc(size=(80, 100))}, r"1\.xml: .*80x100"),
        ({"c/1.png": None, "c/c.json": '{"images": ['}, r"c\.json: .*line 1"),
        (
            {"c/1.png": None, "c/c.json": build_coco(["1.png"], [(0, 9, [1, 1, 5, 5])], {1: "a"})},
            "annotation 1: category_id 9",
        ),
        (
            {"c/1.png": None, "c/c.json": build_coco(["1.png"], [(0, 1, [1, math.nan, 5, 5])], {1: "a"})},
            "annotation 1: .*finite",
        ),
    ],
)
def test_bad_input_is_named(tmp_path, files, error):
    write_yolo_domain(tmp_path / "a"), write_yolo_domain(tmp_path / "b")
    for name, content in files.items():
        write_image(tmp_path / name) if content is None else write_file(tmp_path / name, content)
    with pytest.raises(dg.InputError, match=error):
        load_splits(str(tmp_path), target="b")


EAR = ("ear", 10, 20, 50, 60)
ROW = "0 0.3 0.5 0.4 0.5"
XML = build_voc(("ear", EAR[1:], 0))
ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes></object>"


def build_one_box(name="a.jpg", **fields):
    content = build_coco([name], [(0, 1, [10, 20, 40, 40])], {1: "ear"})
    content["annotations"][0] |= fields
    return content


def build_labelme(*shapes):
    rows = [{"label": "ear", "shape_type": kind, "points": points, "group_id": 1} for kind, points in shapes]
    return {"shapes": rows, "imagePath": "a.jpg", "imageWidth": 100, "imageHeight": 80}


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"images/a.webp.jpg": None, "labels/a.webp.txt": ROW}, None),
        ({"a.jpg": None, "a.jpg.txt": ROW}, None),
        ({"images/IMG_7.JPG": None, "labels/img_7.txt": ROW}, None),
        ({"e\u0301pi.jfif": None, "\u00e9pi.txt": ROW}, None),
        ({"a.jpg": None, "a_jpg.xml": XML.replace("<size>", "<filename>a.jpg</filename><size>")}, None),
        ({"images/row 3.jpg": None, "c.json": build_one_box("/data/local-files/?d=field%5Crow%203.jpg")}, None),
        ({"a.jpg": None, "a.txt": "2" + ROW[1:], "../classes.txt": "weed\n\near\n"}, None),
        ({"a.jpg": None, "a.txt": "1" + ROW[1:], "_darknet.labels": "weed\near"}, None),
        (
            {
                "a.jpg": None,
                "a.txt": ROW + " .2 .4 .3 .5",
                "classes.txt": "ear",
                "d.yaml": "kpt_shape: [2]\nnames: [ear]",
            },
            None,
        ),
        ({"a.jpg": None, "a.txt": "0 .1 .25 .5 .25 .5 .75 .1 .75", "train_list.txt": "./a.jpg"}, None),
        (
            {
                "a.jpg": None,
                "c.json": build_one_box(),
                "captions.json": {"images": [], "annotations": [{"caption": "a"}]},
            },
            "not used",
        ),
        (
            {"a.jpg": None, "b.csv": "image,source,class,confidence,x1,y1,x2,y2\na.jpg,xclick,ear,1,10,20,50,60"},
            "not used",
        ),
        ({"a.jpg": None, "a.txt": ROW + " 1"}, "score or track"),
        ({"a.jpg": None, "a.txt": ROW + " 0.91"}, "score or track"),
        ({"a.jpg": None, "a.txt": ROW + " 0.88 1"}, "score or track"),
        ({"a.jpg": None, "a.txt": f"{ROW}\n{ROW}"}, "repeated"),
        ({"a.jpg": None, "a.txt": ROW, "a.jpg.aux.xml": "<PAMDataset/>"}, "not used"),
        ({"a.jpg": None, "yolo/a.txt": ROW, "voc/a.xml": XML}, "twice"),
        ({"a.jpg": None, "one.json": build_one_box(), "two.json": build_one_box()}, "twice"),
        ({"a.jpg": None, "c.json": build_one_box(image_id="0", category_id="1")}, None),
        ({"a.jpg": None, "c.json": build_one_box(bbox=[50, 60, -40, -40])}, "backwards"),
        (
            {"a.jpg": None, "c.json": build_one_box(bbox=[0, 0, 0, 0], segmentation=[[10, 20, 50, 20, 30, 60]])},
            "polygon",
        ),
        ({"a.jpg": None, "c.json": build_one_box(bbox=None, segmentation=[[10, 20, 50, 20, 30, 60]])}, "polygon"),
        ({"a.jpg": None, "b.csv": "filename;class;xmin;ymin;xmax;ymax\na.jpg;ear;10;20;50;60"}, None),
        ({"a.jpg": None, "b.csv": 'image_id,width,height,bbox,label\na,100,80,"[10.0, 20, 40, 40]",ear'}, None),
        ({"a.jpg": None, "b.csv": "file,class,x_center,y_center,width,height\na.jpg,ear,30,40,40,40"}, None),
        ({"a.jpg": None, "a.json": build_labelme(("rectangle", [[50, 60], [10, 20]]))}, None),
        (
            {"a.jpg": None, "a.json": build_labelme(("circle", [[30, 40], [30, 60]]), ("point", [[1, 1]]))},
            "empty boxes",
        ),
        ({"a.jpg": None, "a.json": build_labelme(("polygon", [[10, 20], [12, 30]]), ("polygon", [[50, 60]]))}, None),
    ],
)
def test_label_variants_give_equal_boxes(tmp_path, files, warning):
    require_module("yaml")
    for name, content in ({"../classes.txt": "ear"} | files).items():
        path = Path(os.path.normpath(tmp_path / "north" / name))
        write_image(path) if content is None else write_file(path, content)
    data = load_splits(tmp_path)
    assert list(list_all_objects(data).values()) == [[EAR]] and data.domains == ["north"]
    assert [warning in description for description in data.warnings] == ([True] if warning else [])


def test_rotated_box_becomes_upright_hull(tmp_path):
    write_image(tmp_path / "coco/a.jpg"), write_image(tmp_path / "voc/a.jpg")
    write_file(tmp_path / "coco/c.json", build_one_box(bbox=[24, 26, 48, 12], attributes={"rotation": 90.0}))
    write_file(tmp_path / "voc/a.xml", build_voc(("ear", (24, 26, 72, 38), 0)).replace("</object>", ROTATION))
    assert list(list_all_objects(load_splits(tmp_path)).values()) == [[("ear", 42, 8, 54, 56)]] * 2


@pytest.mark.parametrize(
    ("images", "labels", "expected"),
    [
        ("images/train/0 images/train/1 images/val/0", "labels/train/0.txt labels/val/0.txt labels/val/1.txt", 2),
        ("JPEGImages/0 SegmentationClass/0 SegmentationClass/1", "Annotations/0.xml Annotations/1.xml", 1),
        ("0 plot#7", "0.txt plot_7.txt", 1),
        ("0 1 2 3 4 5", "0.txt 1.txt", 2),
    ],
    ids=["other split", "mask", "left-over label", "half labelled"],
)
def test_unpaired_images_are_skipped(tmp_path, images, labels, expected):
    for name in images.split():
        write_image(tmp_path / f"north/{name}.png")
    for name in labels.split():
        write_file(tmp_path / "north" / name, XML if name.endswith("xml") else ROW)
    write_file(tmp_path / "classes.txt", "ear")
    data = load_splits(tmp_path)
    assert list(list_all_objects(data).values()) == [[EAR]] * expected
    assert any(key.startswith(("images without annotation", "directories not used")) for key in data.warnings)


def test_csv_rows_pair_within_their_directory(tmp_path):
    rows = [
        "north/1.png,north,\u00e9pi",
        "north/7.png,north,x",
        "south/3.png,south,e\u0301pi",
        "south/4.png,South,\u00e9pi",
    ]
    write_file(
        tmp_path / "b.csv", "\n".join(["image,source,class,x1,y1,x2,y2", *(f"{row},10,20,50,60" for row in rows)])
    )
    for name in ("north/1", "south/3", "south/4", "south/7"):
        write_image(tmp_path / f"{name}.png")
    data = load_splits(tmp_path / "b.csv", target="SOUTH")
    assert list(list_all_objects(data)) == ["north/1.png", "south/3.png", "south/4.png"] and data.classes == [
        "\u00e9pi"
    ]
    assert len(data.test) == 2 and count_warnings(data)["missing images skipped"] == 1


def test_coco_file_without_annotations_is_unused(tmp_path):
    write_image(tmp_path / "north/train/a.jpg"), write_image(tmp_path / "north/test/b.jpg")
    write_file(tmp_path / "north/annotations/instances_train.json", build_one_box())
    write_file(tmp_path / "north/annotations/image_info_test.json", {"images": [{"id": 1, "file_name": "b.jpg"}]})
    assert list_all_objects(load_splits(tmp_path)) == {"north/train/a.jpg": [EAR]}


def test_boxless_object_does_not_make_background(tmp_path):
    names = ["boxed.jpg", "named.jpg", "empty.jpg"]
    for domain in ("coco", "csv", "labelme"):
        for name in names:
            write_image(tmp_path / domain / name)
    write_file(
        tmp_path / "coco/c.json", build_coco(names, [(0, 1, [10, 20, 40, 40]), (1, 1), (2, 2)], {1: "ear", 2: "Empty"})
    )
    write_file(
        tmp_path / "csv/c.csv", "file,class,x1,y1,x2,y2\nboxed.jpg,ear,10,20,50,60\nnamed.jpg,ear,,,,\nempty.jpg,,,,,"
    )
    for name, shapes in [
        ("boxed", [("rectangle", [[10, 20], [50, 60]])]),
        ("named", [("point", [[5, 5]])]),
        ("empty", []),
    ]:
        write_file(tmp_path / f"labelme/{name}.json", build_labelme(*shapes))
    data = load_splits(tmp_path)
    assert Counter(name.split("/")[1] for name in list_all_objects(data)) == {"boxed.jpg": 3, "empty.jpg": 3}
    assert data.classes == ["ear"] and count_warnings(data)["images left out, as none of their objects has a box"] == 3


@pytest.mark.parametrize(
    ("name", "flags"), [("ear", {"ignore": 1}), ("__ignore__", {}), ("DontCare", {}), ("ignored regions", {})]
)
def test_ignore_region_is_not_an_object(tmp_path, name, flags):
    content = build_coco(["a.jpg"], [(0, 1, [10, 20, 40, 40]), (0, 2, [60, 0, 40, 40])], {1: "ear", 2: name})
    content["annotations"][1] |= flags
    write_file(tmp_path / "c.json", content), write_image(tmp_path / "a.jpg")
    data = load_splits(tmp_path)
    detections = concatenate_boxes([([0, 0], np.array([[70, 10, 80, 20], EAR[1:]]), [0.9, 0.8])])
    assert (
        data.classes == ["ear"]
        and compute_metrics(
            Matches(evaluate.build_ground_truth(data.records, data.classes), detections), CountingRule()
        )["map50"]
        == 1
    )


def test_summary_follows_defect_examples(tmp_path, capsys):
    write_yolo_domain(tmp_path / "a", images=9, rows="0 .9 .5 .4 .5")
    for flags, named in [([], 3), (["--all"], 9)]:
        datasets.main(["--data", tmp_path, *flags])
        printed = capsys.readouterr().out
        assert printed.count(".txt") == named and printed.splitlines()[-1].startswith("images: 8 train")


def test_unencodable_name_is_escaped(tmp_path, monkeypatch):
    write_yolo_domain(tmp_path / "a", names="épi\nweed")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    datasets.main(["--data", str(tmp_path)])
    assert rb"\xe9pi" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,class_id,x1,y1,x2,y2", "{},7,10,20,50,60"),
        ("file;class;x1;y1;x2;y2", "{};7;10,0;20;50;60,0"),
        ("file,class,width,height,xmin,ymin,xmax,ymax", "{},7,40,40,10,20,50,60"),
        ("file,class,width,height,xmin,ymin,xmax,ymax", "{},7,100,80,10,20,50,60"),
    ],
)
def test_spreadsheet_conventions(tmp_path, header, row):
    write_file(
        tmp_path / "b.csv",
        "\n".join([header, *(row.format(write_image(tmp_path / f"{n}.png").name) for n in range(3))]),
    )
    assert list(list_all_objects(load_splits(tmp_path)).values()) == [[("7", *EAR[1:])]] * 3


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("file,class,x,y,w,h\n0.png,a,80,60,38,38\n1.png,a,75,60,38,30", "seem to be centres"),
        ("0.png,10,20,50,60,ear\n1.png,10,20,50,60,ear", "header"),
    ],
)
def test_ambiguous_csv_is_refused(tmp_path, content, error):
    write_image(tmp_path / "0.png"), write_image(tmp_path / "1.png"), write_file(tmp_path / "b.csv", content)
    with pytest.raises(dg.InputError, match=error):
        load_splits(tmp_path)


def test_source_column_that_varies_within_an_image_is_no_domain(tmp_path):
    rows = [
        f"{write_image(tmp_path / f'{n}.png').name},{source},ear,{x},20,50,60"
        for n in range(2)
        for source, x in [("manual", 5), ("assisted", 10)]
    ]
    write_file(tmp_path / "b.csv", "\n".join(["file,source,class,x1,y1,x2,y2", *rows]))
    data = load_splits(tmp_path)
    assert len(data.domains) == 1 and count_classes(data.records) == {"ear": 4}


def test_masks_flagged_as_crowds_are_objects(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(
        tmp_path / "c.json",
        build_one_box(iscrowd=1, segmentation={"counts": [8000], "size": [80, 100]}, attributes={"occluded": False}),
    )
    assert list(list_all_objects(load_splits(tmp_path)).values()) == [[EAR]]


def test_upload_prefix_is_ignored(tmp_path):
    write_image(tmp_path / "images/IMG_5.png"), write_file(tmp_path / "labels/0b755313-IMG_5.txt", ROW)
    write_file(tmp_path / "classes.txt", "ear")
    assert list(list_all_objects(load_splits(tmp_path)).values()) == [[EAR]]


def test_wrong_data_path_gets_advice(tmp_path):
    write_yolo_domain(tmp_path / "a"), write_file(tmp_path / "export.zip", "PK")
    for name, advice in [("a/images", r"give --data \S+a$"), ("export.zip", "Unpack it")]:
        with pytest.raises(dg.InputError, match=advice):
            load_splits(tmp_path / name)


def test_background_images_are_counted_and_can_be_skipped(tmp_path):
    write_yolo_domain(tmp_path / "a", images=8)
    for number in range(5):
        write_file(tmp_path / f"a/labels/{number}.txt", "")
    assert re.search("5 of 8 source images have no box.*--skip-empty", load_splits(tmp_path).format_summary())
    assert len(load_splits(tmp_path, skip_empty=True).records) == 3


@pytest.mark.parametrize(
    "files",
    [
        {"1.txt": ROW},
        {"1.mp4": ""},
        {"1.png": None},
        {"1.png": None, "cvat.xml": "<annotations/>"},
        {"1.png": None, "createml.json": [{"image": "1.png"}]},
    ],
)
def test_directory_without_usable_labels_is_named(tmp_path, files):
    write_yolo_domain(tmp_path / "a", rows=ROW)
    for name, content in files.items():
        write_image(tmp_path / "c" / name) if content is None else write_file(tmp_path / "c" / name, content)
    data = load_splits(tmp_path)
    assert len(data.records) == 3 and f"{tmp_path}/c" in data.format_summary()
    with pytest.raises(dg.InputError, match=rf"(?s)--target c.*Not used: {tmp_path}/c"):
        load_splits(tmp_path, target="c")
