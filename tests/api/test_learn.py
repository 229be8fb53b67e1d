"""How `learn` handles its images and settings, with too few iterations for a good model."""

import copy
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

import hcm_torch
from hcm_torch import HcmError, NoObjectError, SearchSettings, Settings
from hcm_torch.checkpoint.schema import compute_digest, serialize_value
from tests.api.samples import make_images, make_quick_settings

IMAGE_COUNT = 5


def get_digest(model):
    return compute_digest(serialize_value(model.known))


@cache
def train_default_model(device):
    return hcm_torch.learn(make_images(IMAGE_COUNT), make_quick_settings(), device)


def train_and_verify_model(settings):
    """Return a model whose parse of a training image has a negative data term: its leaves lie on edges."""
    model = hcm_torch.learn(make_images(IMAGE_COUNT), settings, "cpu")
    assert find_best_parse(model).energy.data.sum() < 0
    return model


@cache
def train_with_overrides(**learn_settings):
    settings = make_quick_settings()
    vars(settings.learn).update(learn_settings)
    return train_and_verify_model(settings)


def find_best_parse(model):
    return model.detect(*make_images(1), SearchSettings(count=1)).detections[0]


def test_model_depends_on_the_seed_but_not_on_image_order_or_the_global_generator(device):
    expected = get_digest(train_default_model(device.type))
    settings = make_quick_settings()
    torch.rand(1)
    assert get_digest(hcm_torch.learn(make_images(IMAGE_COUNT)[::-1], settings, device)) == expected
    settings.seed = 1
    assert get_digest(hcm_torch.learn(make_images(IMAGE_COUNT), settings, device)) != expected


def test_duplicates_and_unreadable_images_are_named_and_excluded(tmp_path):
    for index, image in enumerate(make_images(IMAGE_COUNT)):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    first = Image.fromarray(*make_images(1))
    first.save(tmp_path / "copy.png")
    first.resize((640, 480)).save(tmp_path / "enlarged.jpg", quality=80)
    first.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "mirrored.png")
    (tmp_path / "truncated.jpg").write_bytes(b"\xff\xd8\xff")
    model = hcm_torch.learn(tmp_path, make_quick_settings(), "cpu")
    for name in "copy.png", "enlarged.jpg", "mirrored.png":
        assert model.record.left_out[str(tmp_path / name)] == f"a duplicate of {tmp_path / '0.png'}"
    assert "can't read" in model.record.left_out[str(tmp_path / "truncated.jpg")]
    assert get_digest(model) == get_digest(train_default_model("cpu"))


@pytest.mark.parametrize(("distinct", "copies"), [(0, 1), (1, 1), (3, 1), (2, 6)])
def test_too_few_distinct_images_are_refused(distinct, copies):
    with pytest.raises(HcmError, match=f"too few images: {distinct} of {distinct * copies}"):
        hcm_torch.learn(make_images(distinct) * copies)


def test_blank_images_are_refused():
    with pytest.raises(NoObjectError):
        hcm_torch.learn([Image.new("L", (200, 150), value) for value in range(0, 250, 50)], make_quick_settings())


def test_large_set_is_sampled_and_numpy_settings_are_copied_and_saved(tmp_path):
    settings = make_quick_settings()
    settings.learn.most_photos = np.int64(4)
    settings.search.threshold = np.float32(0.25)
    original = copy.deepcopy(settings)
    model = hcm_torch.learn(np.stack(make_images(9)), settings)
    assert Counter(model.record.left_out.values())["not in the sample"] == 5
    assert sorted([*model.record.used, *model.record.left_out]) == [f"photo {index}" for index in range(9)]
    assert settings == original
    settings.search.rotation = 90
    model.settings.search.rotation = np.float64(original.search.rotation)
    model.save(tmp_path / "model.pt")
    assert hcm_torch.load(tmp_path / "model.pt").settings == model.settings == original


def test_paper_settings_build_the_model_from_a_top_level_concept():
    model = hcm_torch.learn(make_images(IMAGE_COUNT), make_quick_settings(Settings.paper()), "cpu")
    structure = model.structure
    top_level = model.record.vocabularies[-1].level
    assert structure.level[-1] == top_level
    assert ((structure.level == 0) & ~structure.top_down).sum() == 3**top_level
    assert structure.top_down.any()
    assert find_best_parse(model).energy.data.sum() < 0


def test_without_suspicious_coincidence_more_clusters_pass():
    def count_passing(coincidence):
        settings = make_quick_settings()
        settings.learn.coincidence = coincidence
        settings.bottom_up.candidates = 3000  # The few best clusters recur in every image.
        return sum(level.after_coincidence for level in train_and_verify_model(settings).record.vocabularies)

    assert count_passing(True) < count_passing(False)


def test_without_competitive_exclusion_more_concepts_remain():
    kept = [
        sum(level.after_exclusion for level in model.record.vocabularies)
        for model in (train_default_model("cpu"), train_with_overrides(exclusion=False))
    ]
    assert kept[0] < kept[1]


def test_without_top_down_no_node_is_added():
    assert not train_with_overrides(top_down=False).structure.top_down.any()
    assert train_default_model("cpu").structure.top_down.any()


def test_without_the_itv_there_is_no_horizontal_energy():
    assert not find_best_parse(train_with_overrides(itv=False)).energy.horizontal.any()
    assert find_best_parse(train_default_model("cpu")).energy.horizontal.any()


def test_root_selects_another_hypothesis_within_range():
    best_model = train_with_overrides(exclusion=False)  # This leaves several hypotheses even for one object.
    scores = [root.score for root in best_model.record.roots]
    assert len(scores) > 1
    assert scores == sorted(scores, reverse=True)
    assert get_digest(train_with_overrides(exclusion=False, root=len(scores) - 1)) != get_digest(best_model)
    with pytest.raises(HcmError, match=r"learn\.root=99"):
        train_with_overrides(root=99)
