"""Selection of single leaves from the mean evidence in the model's frame, and estimation of their parameters."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.model.leaf_evidence import compute_signed_gradients
from hcm_torch.model.tree_builder import Node, stack_leaves
from hcm_torch.ops.batch import select_top_k
from hcm_torch.ops.filters import blur_binomial
from hcm_torch.ops.nms import suppress_non_maxima
from hcm_torch.ops.statistics import compute_weighted_mean
from hcm_torch.ops.transforms import get_size, make_grid, sample_maps

CANDIDATE_COUNT = 800
MAX_EDGELET_LEAVES = 110
MIN_LEAVES = 9
MIN_SCORE_RATIO = 0.2  # of a leaf to the best leaf
EDGELET_NMS_LENGTH = 3.3  # model pixels along an edge
EDGELET_NMS_WIDTH = 3.2  # and across it
CODEWORD_NMS_DISTANCE = 9.0
MIN_POLARITY_CONTRAST = 0.1  # response of a boundary leaf to the gradient of the mean mask
MIN_BOUNDARY_WEIGHT_RATIO = 0.8  # of the weight of a boundary leaf to the mean response of all leaves


def sample_leaf_responses(leaves: list[Node], evidence: Tensor) -> Tensor:
    """Return [view, leaf]: `evidence` [view, channel, h, w] at the position and channel of each of `leaves`."""
    rows = stack_leaves(leaves, evidence.device)
    samples = sample_maps(evidence, rows[:, :2].expand(len(evidence), 1, -1, -1), STRIDE)[:, :, 0]
    return samples.gather(1, rows[:, 2].long().expand(len(evidence), 1, -1))[:, 0]


def _compare_positions(leaves: Tensor, positions: Tensor, orientation_count: int) -> tuple[Tensor, Tensor]:
    """Return [i, j]: whether `positions` [j, 2] are on the edges of `leaves` [i, 3], and whether in their cells."""
    angles = leaves[:, 2:] * (math.pi / orientation_count)
    dx = positions[:, 0] - leaves[:, :1]
    dy = positions[:, 1] - leaves[:, 1:2]
    along = dx * angles.cos() + dy * angles.sin()
    across = dy * angles.cos() - dx * angles.sin()
    return (along / EDGELET_NMS_LENGTH) ** 2 + (across / EDGELET_NMS_WIDTH) ** 2 < 1, dx.abs() + dy.abs() < STRIDE


def _compare_orientations(channel_difference: Tensor, orientation_count: int) -> Tensor:
    """Return whether orientations that differ by `channel_difference` are within 45 degrees of each other."""
    half_period = orientation_count / 2
    return ((channel_difference + half_period) % orientation_count - half_period).abs() <= orientation_count / 4


def find_leaf_conflicts(first: Tensor, second: Tensor, orientation_count: int) -> Tensor:
    """Return [i, j]: whether leaves `first` [i, 3] and `second` [j, 3] (x, y, channel) respond to the same feature."""
    is_near, is_same_cell = _compare_positions(first, second[:, :2], orientation_count)
    is_parallel = _compare_orientations(second[:, 2] - first[:, 2:], orientation_count)
    distances = torch.hypot(second[:, 0] - first[:, :1], second[:, 1] - first[:, 1:2])
    first_is_edgelet = first[:, 2:] < orientation_count
    second_is_edgelet = second[:, 2] < orientation_count
    edgelet_conflicts = (is_near & is_parallel | is_same_cell) & first_is_edgelet & second_is_edgelet
    return edgelet_conflicts | (distances < CODEWORD_NMS_DISTANCE) & ~first_is_edgelet & ~second_is_edgelet


def select_leaves(mean_evidence: Tensor, weights: Tensor, max_count: int, orientation_count: int) -> list[Node]:
    """Return up to `max_count` leaves by NMS on `mean_evidence` [channel, h, w] times `weights` [h, w]."""
    scores = (mean_evidence * weights).flatten()
    indices = select_top_k(scores, CANDIDATE_COUNT)
    positions = make_grid(get_size(weights), scores.device, STRIDE).flatten(0, 1)[indices % weights.numel()]
    leaves = torch.cat([positions, (indices // weights.numel())[:, None]], 1)
    conflicts = find_leaf_conflicts(leaves, leaves, orientation_count)
    keep = suppress_non_maxima(conflicts, scores[indices] > -1, iteration_count=24)
    rows = torch.cat([leaves, mean_evidence.flatten()[indices, None], scores[indices, None]], 1)[keep][
        :max_count
    ].tolist()
    count = max(sum(row[4] >= MIN_SCORE_RATIO * rows[0][4] for row in rows), MIN_LEAVES)
    return [Node(x=x, y=y, channel=int(channel), weight=max(mean, 1e-3)) for x, y, channel, mean, _ in rows[:count]]


def find_uncovered_cells(root: Node, evidence: Tensor, orientation_count: int) -> Tensor:
    """Return [orientation, h, w]: whether an edgelet at that cell of `evidence` conflicts with no leaf of `root`."""
    size = get_size(evidence)
    positions = make_grid(size, evidence.device, STRIDE).flatten(0, 1)
    leaves = stack_leaves(root.list_leaves(), evidence.device)
    leaves = leaves * (leaves[:, 2:] < orientation_count) + 1e4 * (leaves[:, 2:] >= orientation_count)
    is_near, is_same_cell = _compare_positions(leaves, positions, orientation_count)
    channels = torch.arange(orientation_count, device=evidence.device)
    is_parallel = _compare_orientations(channels[:, None] - leaves[:, 2], orientation_count)
    is_covered = (is_parallel.float() @ is_near.float() > 0) | is_same_cell.any(0)
    return ~is_covered.unflatten(1, size)


def fit_leaf_parameters(root: Node, evidence: Tensor, masks: Tensor, weights: Tensor, orientation_count: int) -> Node:
    """Return `root` with each leaf's mean response, weight and polarity.

    `evidence` [image, channel, h, w] and `masks` [image, 1, h, w] are averaged under `weights` [image]. A leaf has a
    polarity if the masks' boundaries pass through it with the foreground mostly on one side.
    """
    root = root.copy_subtree()
    leaves = root.list_leaves()
    responses = sample_leaf_responses(leaves, compute_weighted_mean(evidence, weights))[0].clamp_min(1e-2)
    gradients = compute_signed_gradients(blur_binomial(compute_weighted_mean(masks, weights)), orientation_count)
    contrast = gradients[:, :orientation_count] - gradients[:, orientation_count:]
    contrast = sample_leaf_responses(leaves, F.pad(contrast, (0, 0, 0, 0, 0, evidence.shape[1] - orientation_count)))[0]
    polarities = contrast.sign() * (contrast.abs() > MIN_POLARITY_CONTRAST)
    leaf_weights = torch.maximum(responses, MIN_BOUNDARY_WEIGHT_RATIO * responses.mean() * polarities.abs())
    for leaf, row in zip(leaves, torch.stack([responses, leaf_weights, polarities], 1).tolist(), strict=True):
        leaf.mean_response = row[0]
        leaf.weight = row[1]
        leaf.polarity = int(row[2])
    return root
