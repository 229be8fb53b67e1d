"""Partitioning the training images by view or kind of object, before any model is learned.

A cluster has a template, the mean of its images' best windows. An image is always compared with the mean of the
cluster's other images, so that it cannot confirm its own assignment.
"""

import math
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.config.settings import Settings
from hcm_torch.detection.template_matching import RotationGrid
from hcm_torch.learning.components.windows import Matches, WindowMatcher, Windows, extract_windows
from hcm_torch.learning.training_set import TrainingSet
from hcm_torch.ops.batch import select_top_k

MIN_CLUSTER_SIZE = 6  # images
MIN_CLUSTER_FRACTION = 0.1  # of the clustered images
CLUSTERED_BATCH_COUNT = 3  # The images of further batches are assigned to the clusters.
MAX_SEED_COUNT = 36
MAX_INITIAL_CLUSTER_COUNT = 8
NEIGHBOR_COUNTS = (3, 5, 6)  # images that a seed's template averages, in each iteration
ASSIGNMENT_ITERATIONS = 2  # before each test of the clusters
ROTATION_STEP_DEGREES = 20.0
# Two clusters are distinct if each one's images resemble the other's template much less than their own.
MAX_CROSS_SIMILARITY_RATIO = 0.56
MIN_SIMILARITY_GAP = 0.15


def _compute_templates(matches: Matches, membership: Tensor) -> Tensor:
    """Return the sums [template, 1, dimension] of the matched windows under `membership` [template, image]."""
    return membership[:, None] @ matches.vectors


def _update_matches(matcher: WindowMatcher, windows: Windows, matches: Matches, membership: Tensor) -> Matches:
    """Match each image with the leave-one-out templates of the clusters in `membership` [template, image]."""
    templates = _compute_templates(matches, membership) - membership[..., None] * matches.vectors
    return matcher.match_templates(templates, windows)


def _assign_images(matches: Matches) -> Tensor:
    """Return the one-hot membership [template, image] of each image in the cluster of its most similar template."""
    return F.one_hot(matches.similarities.argmax(0), len(matches)).T.float()


def _initialize_clusters(matcher: WindowMatcher, windows: Windows, count: int) -> Matches:
    """Develop a template from each image's first window, and greedily select `count` that explain all images best."""
    matches = matcher.match_templates(windows.vectors[:MAX_SEED_COUNT, :1], windows)
    for neighbor_count in NEIGHBOR_COUNTS:
        neighbors = select_top_k(matches.similarities, neighbor_count)
        membership = torch.zeros_like(matches.similarities).scatter_(1, neighbors, 1.0)
        matches = _update_matches(matcher, windows, matches, membership)
    similarities = matches.similarities.cpu()
    explained = torch.zeros(len(windows))
    selected: list[int] = []
    for _ in range(count):
        totals = torch.maximum(similarities, explained).sum(1)
        totals[selected] = -torch.inf
        selected.append(int(totals.argmax()))
        explained = torch.maximum(explained, similarities[selected[-1]])
    return matches[selected]


def find_redundant_cluster(similarities: Tensor, membership: Tensor, max_count: int) -> int | None:
    """Return the index of a cluster that is too small, not distinct from a larger one, or beyond `max_count`.

    `similarities` and `membership` are [cluster, image]. Returns None if all clusters can be kept.
    """
    sizes = membership.sum(1)
    if sizes.min() < max(MIN_CLUSTER_SIZE, MIN_CLUSTER_FRACTION * membership.shape[1]):
        return int(sizes.argmin())
    means = similarities @ membership.T / sizes  # [template, cluster of the images]
    own = (means.diag() + means.diag()[:, None]) / 2
    cross = (means + means.T) / 2
    margins = torch.minimum(MAX_CROSS_SIMILARITY_RATIO * own, own - MIN_SIMILARITY_GAP) - cross
    margins.fill_diagonal_(math.inf)
    if margins.min() > 0 and len(sizes) <= max_count:
        return None
    return min(divmod(int(margins.argmin()), len(sizes)), key=lambda index: (int(sizes[index]), -index))


def cluster_windows(matcher: WindowMatcher, windows: Windows, max_count: int) -> tuple[Tensor, Tensor] | None:
    """Return each image's cluster index [image] and the templates [cluster, 1, dimension], or None for one cluster.

    Starts with too many clusters, and alternates between reassigning the images and removing a redundant cluster.
    """
    initial_count = min(len(windows) // MIN_CLUSTER_SIZE, max(MAX_INITIAL_CLUSTER_COUNT, max_count))
    matches = _initialize_clusters(matcher, windows, initial_count)
    while len(matches) > 1:
        for _ in range(ASSIGNMENT_ITERATIONS):
            matches = _update_matches(matcher, windows, matches, _assign_images(matches))
        membership = _assign_images(matches)
        redundant = find_redundant_cluster(matches.similarities.cpu(), membership.cpu(), max_count)
        if redundant is None:
            return membership.argmax(0), _compute_templates(matches, membership)
        matches = matches[[index for index in range(len(matches)) if index != redundant]]
    return None


def partition_images(training_set: TrainingSet, settings: Settings) -> list[list[int]]:
    """Return the image indices of each view or kind of object in `training_set`, the largest group first."""
    learn = settings.learn
    all_indices = list(range(len(training_set.images)))
    primary = training_set.primary_batch
    if learn.max_components == 1 or not primary.features.use_objectness or len(all_indices) < 2 * MIN_CLUSTER_SIZE:
        return [all_indices]
    rotations = RotationGrid.from_search(settings.search, ROTATION_STEP_DEGREES, primary.matcher.config, primary.device)
    matcher = WindowMatcher(rotations, primary.matcher.background.whitened_count, primary.features.orientation_count)
    batch_windows = map(extract_windows, training_set)
    windows = Windows.cat(list(islice(batch_windows, CLUSTERED_BATCH_COUNT)))
    clusters = cluster_windows(matcher, windows, learn.max_components)
    if clusters is None:
        return [all_indices]
    first_labels, templates = clusters
    further_labels = [matcher.match_templates(templates, further).similarities.argmax(0) for further in batch_windows]
    labels = torch.cat([first_labels, *further_labels]).tolist()
    groups = [[index for index in all_indices if labels[index] == label] for label in range(len(templates))]
    return sorted(groups, key=lambda group: (-len(group), group[0]))
