import torch

from hcm_torch.learning.bottom_up.clustering import cluster_compositions, compute_composition_itv
from hcm_torch.learning.bottom_up.composition import Instances, find_instances, find_local_maxima, sample_compositions
from hcm_torch.learning.bottom_up.concepts import Concepts, LevelGeometry
from hcm_torch.learning.bottom_up.search_space import UnalignedSpace


def cluster_edgelets(children, positions):
    device = children.device
    space = UnalignedSpace([torch.zeros(8, 1, 1, 1, device=device)], torch.zeros(1, 1, 1, 2, 3, device=device))
    triplets = Instances(children, positions, torch.ones_like(children).float())
    return cluster_compositions(
        triplets, Concepts.from_channels(8, device), space, 1, 10, torch.Generator().manual_seed(0)
    )


def test_instances_are_the_highest_peaks_with_their_concepts(device):
    maps = torch.zeros(3, 10, 12, 1, device=device)
    for concept, x, y, score in (2, 7, 3, 0.9), (2, 8, 3, 0.8), (0, 1, 6, 0.5), (1, 1, 6, 0.4), (1, 4, 9, 0.3):
        maps[concept, y, x] = score
    instances = find_instances(maps * find_local_maxima(maps), 3)[0]
    assert (instances.concepts.tolist(), instances.positions.tolist()) == ([2, 0, 1], [[7, 3], [1, 6], [4, 9]])


def test_composition_finds_the_triplets_within_range_and_no_others(device):
    xy = [(0, 0), (4, 0), (0, 4), (4, 4), (20, 20), (24, 20), (21, 20), (2, -3)]
    score = [1, 1, 1, 1, 1, 1, 1, 0.0]
    instances = Instances(*(torch.tensor([values], device=device) for values in ([3, 2, 1, 0, 4, 5, 6, 7], xy, score)))
    triplets = sample_compositions(instances, LevelGeometry(3, 6, 1, 0.0, 0.0), 2000, torch.Generator().manual_seed(0))
    assert set(map(tuple, triplets.concepts.tolist())) == {(0, 1, 2), (0, 1, 3), (0, 2, 3), (1, 2, 3)}
    assert triplets.positions.equal(instances.positions[0, 3 - triplets.concepts])


def test_clustering_separates_shapes_and_concepts_at_any_position(device):
    wedge, mirrored = ((-2, -1), (2, -1), (0, 2)), ((-2, 1), (2, 1), (0, -2))
    kinds = [((0, 2, 4), wedge), ((0, 2, 4), mirrored), ((1, 2, 4), wedge)]
    children, offsets = (torch.tensor(values * 6, device=device) for values in zip(*kinds, strict=True))
    centers = torch.randint(50, (18, 1, 2), generator=torch.Generator().manual_seed(0)).to(device)
    concepts, clusters = cluster_edgelets(children, offsets + centers)
    assert clusters == 3
    expected = [[[*xy, channel] for channel, xy in zip(*kind, strict=True)] for kind in kinds]
    assert sorted(concepts.leaves.tolist()) == sorted(expected)


def test_a_concept_has_the_mean_and_variance_of_its_cluster(device):
    positions = torch.tensor([[(0, 0), (6, 0), (3, height)] for height in (3, 4, 4, 5, 6)], device=device)
    children = torch.tensor([(0, 2, 4)] * 5, device=device)
    concepts, _ = cluster_edgelets(children, positions)
    itv = compute_composition_itv(positions, children, 1, 8)
    mean = compute_composition_itv(concepts.offsets, concepts.children, 1, 8) + concepts.itv_shift
    torch.testing.assert_close(mean[0], itv.mean(0))
    torch.testing.assert_close(concepts.itv_variance[0], itv.var(0, correction=0))
