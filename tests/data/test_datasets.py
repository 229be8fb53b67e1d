import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.io import savemat

from hcm_torch.config.data import DataSettings
from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.image_io import read_image
from hcm_torch.data.registry import open_dataset
from hcm_torch.data.weizmann import ORIGINAL_DIGEST, SPLITS, compute_digest, select_training_numbers
from hcm_torch.errors import HcmError
from tests.data.helpers import save_image


def list_samples(name, root, role, **overrides):
    return open_dataset(DataSettings(name=name, root=root and str(root), **overrides), role).samples


def list_horse_numbers(root, role, **overrides):
    return [int(sample.path.stem[-3:]) for sample in list_samples("weizmann", root, role, **overrides)]


@pytest.fixture(scope="module")
def weizmann_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "weizmann_horse_db"
    for directory in ("rgb", "figure_ground", "gray"):
        (root / directory).mkdir(parents=True)
        for number in range(1, 329):
            (root / directory / f"horse{number:03d}.jpg").touch()
    return root


def test_weizmann_splits(weizmann_root):
    assert list_horse_numbers(weizmann_root, "train") == list(range(1, 13))
    assert list_horse_numbers(weizmann_root, "test") == list(range(13, 329))
    assert (
        list_horse_numbers(weizmann_root, "val")
        == list_horse_numbers(weizmann_root, "test", split="val")
        == list(range(13, 113))
    )
    assert list_horse_numbers(weizmann_root, "test", split="untuned") == list(range(113, 329))


def test_weizmann_is_found_under_hcm_data_or_a_parent_directory(weizmann_root, monkeypatch):
    monkeypatch.setenv("HCM_DATA", str(weizmann_root.parent))
    assert list_samples("weizmann", None, "train")[0].name == "rgb/horse001.jpg"
    assert list_samples("weizmann", weizmann_root.parent, "train")[0].name == "weizmann_horse_db/rgb/horse001.jpg"


@settings(derandomize=True, deadline=None, max_examples=20)
@given(count=st.integers(2, 226), draw=st.none() | st.integers(0, 99))
def test_training_horses_are_never_scored(weizmann_root, count, draw):
    selection = {"train_count": count, "draw": draw}
    training = set(list_horse_numbers(weizmann_root, "train", **selection))
    assert len(training) == count and 318 not in training
    assert set(list_horse_numbers(weizmann_root, "test", **selection)) == set(SPLITS["test"]) - training
    assert list_horse_numbers(weizmann_root, "val", **selection) == list(SPLITS["val"])
    assert set(select_training_numbers(DataSettings(train_count=count - 1, draw=draw))) < training


def test_draws_differ():
    assert len({tuple(select_training_numbers(DataSettings(draw=draw))) for draw in (None, 0, 1)}) == 3


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"split": "tset"}, "no split 'tset'; it has: test, val, untuned"),
        ({"train_count": 0}, "from 1 to 326"),
        ({"train_count": 326, "split": "val"}, "left to score"),
        ({"masks": "x"}, "requires data=folder"),
        ({"name": "horses"}, "unknown dataset 'horses'"),
    ],
)
def test_bad_settings_name_the_reason(weizmann_root, overrides, reason):
    with pytest.raises(HcmError, match=reason):
        open_dataset(DataSettings(**{"name": "weizmann", "root": str(weizmann_root)} | overrides), "test")


def test_real_horses_agree_between_layouts(public_data):
    original = {
        sample.path.stem: sample for sample in list_samples("weizmann", public_data("weizmann_horse_db"), "test")
    }
    kaggle = list_samples("weizmann", public_data("weizmann_kaggle"), "test")
    assert len(original) == 316 and kaggle[0].name == "horse/horse016.png"
    ids = original["horse016"].load_ground_truth()
    assert ids.max() == 1 and (ids == kaggle[0].load_ground_truth()).mean() > 0.99


def test_missing_training_horses_are_named(tmp_path):
    save_image(tmp_path / "horse/horse001.png")
    with pytest.raises(HcmError, match=r"lacks 11 .* horse002"):
        list_horse_numbers(tmp_path, "train")


def test_caltech_contours_splits_and_renamed_directories(tmp_path):
    (annotations := tmp_path / "Annotations/Faces_2").mkdir(parents=True)
    square = {"box_coord": [[2, 5, 3, 8]], "obj_contour": [[0, 3, 3, 0], [0, 0, 2, 2]]}
    for number in range(1, 24):
        save_image(tmp_path / f"101_ObjectCategories/Faces/image_{number:04d}.jpg")
        savemat(
            annotations / f"annotation_{number:04d}.mat", square | ({"obj_contour": [[1], [1]]} if number == 4 else {})
        )
    training, scored = (list_samples("caltech101", tmp_path, role, category="faces") for role in ("train", "val"))
    assert [int(sample.path.stem[-4:]) for sample in training + scored] == [*range(1, 24, 2), *range(2, 24, 2)]
    expected = np.zeros((6, 8))
    expected[1:4, 2:6] = 1
    assert np.array_equal(scored[0].load_ground_truth(), expected) and scored[1].load_ground_truth is None
    (warning,) = open_dataset(DataSettings("caltech101", str(tmp_path), category="faces"), "test").warnings
    assert warning.startswith("1 of 11 images were not scored")
    with pytest.raises(HcmError, match=r"no category 'face'; it has: Faces"):
        list_samples("caltech101", tmp_path, "train", category="face")


def test_real_caltech_contours(public_data):
    for sample in list_samples("caltech101", public_data("caltech101"), "test", category="Faces")[:5]:
        ids = sample.load_ground_truth()
        assert ids.shape == read_image(sample.path).pixels.shape[:2] and 0.05 < ids.mean() < 0.6


def test_the_demo_is_rendered_into_the_cache_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    training, scored = list_samples("demo", None, "train"), list_samples("demo", None, "val")
    assert (len(training), len(scored), len({sample.name for sample in training + scored})) == (12, 24, 36)
    pixels, mask = make_demo_image(12)
    assert scored[0].path.is_relative_to(tmp_path)
    assert np.array_equal(read_image(scored[0].path).pixels, pixels) and np.array_equal(
        scored[0].load_ground_truth(), mask
    )
    inode = training[0].path.stat().st_ino
    assert list_samples("demo", None, "train")[0].path.stat().st_ino == inode


def test_demo_animals_are_connected_and_varied():
    masks = [make_demo_image(index, seed=1)[1] for index in range(24)]
    assert all(ndimage.label(mask, np.ones((3, 3)))[1] == 1 for mask in masks)
    assert not any(mask[[0, -1]].any() or mask[:, [0, -1]].any() for mask in masks)
    areas = [mask.sum() for mask in masks]
    assert max(areas) > 1.6 * min(areas)
    faces_right = [xs[0] > xs.mean() for _, xs in map(np.nonzero, masks)]  # The ear is the highest point.
    assert 6 <= sum(faces_right) <= 18
    assert not np.array_equal(masks[0], make_demo_image(0, seed=2)[1])


def test_missing_annotations_give_a_warning(tmp_path, weizmann_root):
    for number in range(1, 15):
        save_image(tmp_path / f"caltech101/101_ObjectCategories/butterfly/image_{number:04d}.jpg")
        save_image(tmp_path / f"weizmann/rgb/horse{number:03d}.jpg")
    for name, directory in (("caltech101", "Annotations/butterfly"), ("weizmann", "figure_ground")):
        data_settings = DataSettings(name, str(tmp_path / name))
        (warning,) = open_dataset(data_settings, "test").warnings
        assert warning.startswith("nothing was scored") and warning.endswith(directory)
        assert open_dataset(data_settings, "train").warnings == ()
    assert open_dataset(DataSettings("weizmann", str(weizmann_root)), "test").warnings == ()


def test_the_real_horses_have_the_recorded_digest(public_data):
    assert compute_digest(public_data("weizmann_horse_db")) == ORIGINAL_DIGEST
