"""Partitioning the training images, and learning a component from each group."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hcm_torch import LearnSettings, Settings
from hcm_torch.data.demo import make_demo_image
from hcm_torch.data.image_io import read_image
from hcm_torch.features.resized_image import ResizedImage
from hcm_torch.learning import mixture_trainer, training_set
from hcm_torch.learning.components.clustering import find_redundant_cluster, partition_images
from hcm_torch.learning.model_config import make_model_config
from hcm_torch.learning.training_set import TrainingSet


@pytest.fixture(scope="module")
def images():
    """Demo animals, upright at even indices and on their side at odd ones. Some of each are mirror images."""
    arrays = [np.rot90(make_demo_image(index)[0], index % 2) for index in range(24)]
    return [ResizedImage.from_image(read_image(array), 192) for array in arrays]


def compute_partition(images, device, settings=None):
    settings = settings or Settings()
    data = TrainingSet.from_images(images, settings, make_model_config(settings).template, device)
    return sorted(partition_images(data, settings))


def test_two_views_are_separated_and_further_images_are_assigned(images, device, monkeypatch):
    monkeypatch.setattr(training_set, "BATCH_SIZE", 7)  # The last three images are then not clustered.
    assert compute_partition(images, device) == [list(range(0, 24, 2)), list(range(1, 24, 2))]


def test_one_view_is_not_split(images, device):
    assert compute_partition(images[::2], device) == [list(range(12))]


def test_views_are_one_component_under_a_limit_or_a_search_of_all_angles(images):
    any_angle = Settings()
    any_angle.search.rotation = 180
    for settings in Settings(learn=LearnSettings(max_components=1)), any_angle:
        assert compute_partition(images[:16], torch.device("cpu"), settings) == [list(range(16))]


@pytest.mark.parametrize(
    ("sizes", "own", "cross", "max_count", "expected"),
    [
        ((8, 7, 6), 0.5, 0.2, 3, None),
        ((8, 5, 9), 0.5, 0.2, 3, 1),  # too few images
        ((40, 25, 7), 0.5, 0.2, 3, 2),  # too small a fraction
        ((8, 7, 6), 0.8, 0.6, 3, 1),  # The first two are variants of one shape.
        ((7, 8, 6), 0.2, 0.1, 3, 0),  # The first two differ no more than unrelated images do.
        ((8, 7, 6), 0.5, 0.2, 2, 1),  # one too many
    ],
)
def test_redundant_cluster_is_small_or_resembles_a_larger_one(sizes, own, cross, max_count, expected):
    labels = torch.arange(3).repeat_interleave(torch.tensor(sizes))
    means = torch.tensor([[own, cross, 0], [cross, own, 0], [0, 0, own]])
    assert find_redundant_cluster(means[:, labels], torch.eye(3)[:, labels], max_count) == expected


@pytest.mark.parametrize(
    ("refused_sizes", "expected_groups", "expected_roots"),
    [
        ((), [[0, 2, 4], [1, 3]], [1, 0]),
        ((3,), [[1, 3]], [1]),
        ((3, 2), [[0, 1, 2, 3, 4]], [1]),
    ],
)
def test_refused_groups_are_dropped_unless_all_are(images, monkeypatch, refused_sizes, expected_groups, expected_roots):
    def train_component(data, settings, solver, finish_stage):
        refusal = "no common object" if len(data.images) in refused_sizes else None
        return SimpleNamespace(refusal=refusal, images=data.images, root=settings.learn.root)

    monkeypatch.setattr(mixture_trainer, "partition_images", lambda *_: [[0, 2, 4], [1, 3]])
    monkeypatch.setattr(mixture_trainer, "train_component", train_component)
    settings = Settings(learn=LearnSettings(root=1))
    components = mixture_trainer.train_model(images[:5], settings, torch.device("cpu"), None, print, print)
    assert [component.image_indices for component in components] == expected_groups
    assert [component.result.root for component in components] == expected_roots
    for component in components:
        assert list(map(id, component.result.images)) == [id(images[index]) for index in component.image_indices]
