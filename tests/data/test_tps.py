import numpy as np
import pytest
from PIL import Image

from hcm_torch.data.annotations import Annotation, order_labels
from hcm_torch.data.landmark_files import read_landmark_files
from hcm_torch.data.tps import read_tps
from hcm_torch.errors import HcmError

RECORD = "LM=2\n10.00000 20.00000\n30.50000 5.00000\nIMAGE=Flügel.png\nID=0\nSCALE=0.25\n"
EXPECTED = [("1", (10, 40)), ("2", (30.5, 55))]


@pytest.fixture
def write_file(tmp_path):
    for seed, name in enumerate(["Flügel.png", "b.png", "c.png"]):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(60, 80), dtype=np.uint8)).save(tmp_path / name)

    def write_file(content, name="a.tps"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def list_points(annotation):
    return [(point.label, point.position) for point in annotation.points]


@pytest.mark.parametrize(
    "content",
    [
        RECORD,
        RECORD.replace("\n", " \r\n\r\n"),
        RECORD.replace("\n", "\r"),
        RECORD.encode("utf-8-sig"),
        (RECORD + "COMMENT=in µm, LM=3\nVARIABLES=sex=f\n").encode("cp1252"),
        RECORD.replace(".00000", ".").replace(" ", "\t"),
        RECORD.replace(".00000", ",00000").replace(".5", ",5").replace("0.25", "0,25"),
        RECORD.lower().replace("=", " = "),
        RECORD.replace("IMAGE=Flügel.png", "IMAGE=C:\\Users\\lab\\wings\\FLÜGEL.PNG"),
        RECORD.replace("IMAGE=", "CURVES=1\nPOINTS=2\n1 2\n3 4\nOUTLINES=1\nPOINTS=1\n5 6\nIMAGE="),
        "LM=0\nIMAGE=missing.jpg\nID=7\n" + RECORD,
    ],
)
def test_variants_of_a_record_give_the_same_points(write_file, content):
    tps = read_tps(write_file(content))
    (annotation,) = tps.annotations
    assert list_points(annotation) == EXPECTED
    assert [(path.name, scale) for path, scale in tps.scales] == [("Flügel.png", 0.25)]


def test_records_of_one_image_are_groups_and_missing_landmarks_keep_their_index(write_file):
    content = (
        "LM=3\n1 1\n-1 -1\n3 3\nIMAGE=b.png\nLM=3\n1 1\n2 2\nNA NA\nIMAGE=c.png\nLM=3\n4 4\n-1 -1\n6 6\nIMAGE=b.png"
    )
    first, second = read_tps(write_file(content)).annotations
    assert [[point.label for point in group] for group in first.point_groups] == [["1", "3"], ["1", "3"]]
    assert [point.label for point in second.points] == ["1", "2"]
    assert order_labels([first, second]) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("x,y\n1,2\n", "not a TPS or LabelMe file: line 1"),
        (RECORD.encode("utf-16"), "UTF-16"),
        (RECORD.replace("LM=2", "LM3=2"), "three-dimensional"),
        (RECORD.replace("LM=2", "LM=3"), "line 1: LM=3 is followed by 2"),
        (RECORD + "LM=1\n1 2\nIMAGE=b.png\n", "line 7: LM=1, but earlier records have 2"),
        (RECORD.replace("30.50000 5", "30.5;5"), "line 3: expected the coordinates"),
        (RECORD.replace("0.25", "0"), "SCALE=0"),
        (RECORD.replace("IMAGE=Flügel.png\n", ""), "no IMAGE="),
        (RECORD.replace("Flügel", "other"), "other.png of the record at line 1 is missing"),
        (RECORD.replace("30.5", "3000.5"), "outside the 80 x 60 image Flügel.png"),
    ],
)
def test_invalid_file_names_the_cause(write_file, content, message):
    with pytest.raises(HcmError, match=message):
        read_tps(write_file(content))


def test_exif_orientation_gives_both_interpretations(write_file, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (60, 50)).save(tmp_path / "rotated.jpg", exif=exif)
    (annotation,) = read_tps(write_file("LM=1\n10 20\nIMAGE=rotated.jpg\n")).annotations
    assert list_points(annotation) == [("1", (10, 40))]
    assert list_points(annotation.exif_alternative) == [("1", (20, 10))]


def test_directory_yields_its_tps_files_once_and_images_are_found_in_the_image_root(write_file, tmp_path):
    write_file(RECORD, "labels/a.TPS")
    write_file(RECORD, "labels/copy.tps")
    write_file(RECORD.replace("Flügel", "b"), "labels/b.txt")
    write_file("notes", "labels/notes.txt")
    annotations = read_landmark_files([tmp_path / "labels"], image_root=tmp_path).annotations
    assert [annotation.image.name for annotation in annotations] == ["Flügel.png", "b.png"]


@pytest.mark.parametrize(("other_scale", "expected"), [("", 0.25), ("0.252", 0.251), ("0.5", None)])
def test_scale_is_common_only_if_the_records_agree(write_file, other_scale, expected):
    files = read_landmark_files([write_file(f"{RECORD}LM=0\nIMAGE=b.png\nSCALE={other_scale}\n")])
    assert files.common_scale == pytest.approx(expected)


@pytest.mark.parametrize(
    ("orders", "expected"), [(["ac", "abc"], "abc"), (["ab", "acd"], "abcd"), (["ba", "ab"], "ba")]
)
def test_labeling_orders_are_merged(orders, expected):
    annotations = [Annotation.from_positions("", "", dict.fromkeys(order, (0, 0))) for order in orders]
    assert order_labels(annotations) == list(expected)
