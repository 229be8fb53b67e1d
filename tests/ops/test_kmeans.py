import pytest
import torch
from torch.testing import assert_close

from hcm_torch.ops.kmeans import run_kmeans


def run_reference_kmeans(points, cluster_count, iteration_count):
    centers = list(points[:cluster_count])
    for _ in range(iteration_count):
        labels = [min(range(cluster_count), key=lambda k, point=point: (point - centers[k]).norm()) for point in points]
        for k in set(labels):
            centers[k] = points[torch.tensor(labels) == k].mean(0)
    return torch.stack(centers), labels


@pytest.mark.parametrize("iteration_count", [1, 4])
def test_padded_sets_match_sequential_reference(iteration_count, device):
    points = torch.randn(5, 30, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(iteration_count))
    sizes = torch.tensor([30, 17, 5, 1, 30])
    cluster_counts = torch.tensor([5, 3, 5, 1, 1])
    valid_mask = torch.arange(30) < sizes[:, None]
    centers, memberships = (
        output.cpu()
        for output in run_kmeans(
            points.to(device), valid_mask.to(device), cluster_counts.to(device), 5, iteration_count
        )
    )
    assert memberships.sum(-1).equal(valid_mask.double())
    for index, (size, cluster_count) in enumerate(zip(sizes, cluster_counts, strict=True)):
        expected, labels = run_reference_kmeans(points[index, :size], cluster_count, iteration_count)
        assert memberships[index, :size].argmax(-1).tolist() == labels
        assert_close(centers[index, :cluster_count], expected)


def test_empty_cluster_keeps_its_center(device):
    points = torch.full((1, 4, 2), 3.0, device=device)
    valid_mask = torch.ones(1, 4, dtype=torch.bool, device=device)
    centers, memberships = run_kmeans(points, valid_mask, torch.tensor([2], device=device), 2, 3)
    assert centers.tolist() == [[[3, 3], [3, 3]]]
    assert memberships.sum(1).tolist() == [[4, 0]]
