import pytest
from PIL import Image

from hcm_torch.config.data import DataSettings
from hcm_torch.data.registry import open_dataset
from hcm_torch.errors import HcmError
from tests.data.helpers import save_image


def open_directory(root, split="test", /, **settings):
    return open_dataset(DataSettings(name="folder", root=root and str(root), **settings), split)


def get_names(dataset):
    return [sample.name for sample in dataset.samples]


def test_every_file_is_an_image_or_is_counted(tmp_path):
    names = ["B.JPG", "a, é=1/x.png", "a.jpg", "masks/venetian.jpg"]
    for name in (*names, "._a.jpg", ".thumbnails/a.png", "__MACOSX/a.jpg", "run/masks/a.png"):
        save_image(tmp_path / name)
    for name in (".DS_Store", "Thumbs.db", "a.txt", "b.TXT", "README", "c.CR2", "run/.hcm_run"):
        (tmp_path / name).touch()
    dataset = open_directory(tmp_path)
    assert get_names(dataset) == names and all(sample.path == tmp_path / sample.name for sample in dataset.samples)
    assert dataset.skipped_files == {
        ".DS_Store": 1,
        "._*": 1,
        ".cr2 (camera RAW is not supported: export JPEG or TIFF)": 1,
        ".db": 1,
        ".txt": 2,
        "hidden directory": 2,
        "output directory": 1,
        "without extension": 1,
    }


def test_a_runs_outputs_are_skipped_unless_they_are_the_root(tmp_path):
    for name in ("a.jpg", "more/b.jpg", "masks/a.png", "crops/a_1.png"):
        save_image(tmp_path / name)
    (tmp_path / ".hcm_run").touch()
    assert get_names(open_directory(tmp_path)) == ["a.jpg", "more/b.jpg"]
    assert get_names(open_directory(tmp_path / "crops")) == ["a_1.png"]


def test_a_single_image(tmp_path):
    dataset = open_directory(save_image(tmp_path / "a.jpg"), masks=str(save_image(tmp_path / "any.png")))
    assert (dataset.root, get_names(dataset)) == (tmp_path, ["a.jpg"]) and dataset.samples[
        0
    ].load_ground_truth().shape == (6, 8)


def test_links_are_followed_once_and_a_broken_one_is_listed_for_its_error(tmp_path):
    save_image(tmp_path / "elsewhere/a.jpg")
    save_image(tmp_path / "images/real/b.jpg")
    for link, target in {"in": "../elsewhere", "loop": ".", "again": "real", "missing.jpg": "nothing"}.items():
        (tmp_path / "images" / link).symlink_to(target)
    assert get_names(open_directory(tmp_path / "images")) == ["in/a.jpg", "missing.jpg", "real/b.jpg"]


def test_masks_are_matched_by_name_and_are_not_images(tmp_path):
    masks = {
        "a.jpg": "a.png",
        "a.png": "a.png.png",
        "b/c.jpg": "b/c.bmp",
        "d.jpg": "d_mask.png",
        "é.jpg": "e\u0301.png",
    }
    for width, (name, mask) in enumerate(masks.items(), 1):
        save_image(tmp_path / name)
        save_image(tmp_path / "truth" / mask, Image.new("L", (width, 4)))
    save_image(tmp_path / "truth/a.tif")
    save_image(tmp_path / "unlabeled.jpg")
    dataset = open_directory(tmp_path, masks=str(tmp_path / "truth"))
    widths = {
        sample.name: sample.load_ground_truth and sample.load_ground_truth().shape[1] for sample in dataset.samples
    }
    assert widths == {"a.jpg": 1, "a.png": 2, "b/c.jpg": 3, "d.jpg": 4, "é.jpg": 5, "unlabeled.jpg": None}


@pytest.mark.parametrize("draw", [None, 1])
def test_training_images_are_not_scored(tmp_path, draw):
    for index in range(20):
        save_image(tmp_path / f"images/{index}.jpg")
        save_image(tmp_path / f"masks/{index}.png")
    settings = {"masks": str(tmp_path / "masks"), "train_count": 5, "draw": draw}
    training, scored = (open_directory(tmp_path / "images", split, **settings) for split in ("train", "test"))
    assert len(training.samples) == 5 and len(scored.samples) == 20
    assert [sample.name for sample in scored.samples if not sample.load_ground_truth] == get_names(training)
    assert len(open_directory(tmp_path / "images", "train").samples) == 20


@pytest.mark.parametrize(
    ("root", "settings", "reason"),
    [
        (None, {}, "needs data.root"),
        ("missing", {}, "missing does not exist"),
        ("raw", {}, "no images in .*raw .*1 .nef .*RAW is not supported"),
        ("images", {"split": "val"}, "no split 'val'"),
        ("images", {"train_count": 2}, "from 1 to 1"),
        ("images", {"masks": "missing"}, "data.masks: .*missing does not exist"),
        ("images", {"masks": "images"}, "different directories"),
        ("images", {"masks": "other"}, "a.jpg would be .*other/a.png"),
        ("images", {"masks": "other/b.png"}, "needs a directory of masks"),
    ],
)
def test_errors_name_the_reason(tmp_path, monkeypatch, root, settings, reason):
    monkeypatch.chdir(tmp_path)
    for name in ("images/a.jpg", "other/b.png", "raw/a.nef"):
        save_image(tmp_path / name, format="PNG")
    with pytest.raises(HcmError, match=reason):
        open_directory(root, "train", **settings)
