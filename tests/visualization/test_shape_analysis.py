import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import procrustes

from hcm_torch.visualization.shape_analysis import collect_shapes, rank_for_labeling, superimpose_shapes

NAMES = list("abcdef")
MEAN_SHAPE = np.array([0, 100, 130 + 40j, 90 + 70j, 30 + 60j, 10 + 25j])


def make_row(image, positions, size=100, **fields):
    landmarks = {name: [z.real, z.imag] for name, z in zip(NAMES, positions, strict=True) if np.isfinite(z)}
    return {"image": image, "detections": [{"box": [0, 0, size, size], "landmarks": landmarks, **fields}]}


def superimpose_positions(positions):
    return superimpose_shapes(collect_shapes([make_row(str(i), row) for i, row in enumerate(positions)], NAMES))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 1000))
def test_similar_shapes_coincide_despite_reflection_and_missing_landmarks(seed):
    rng = np.random.default_rng(seed)
    positions = MEAN_SHAPE * rng.uniform(0.2, 5, (8, 1)) * np.exp(1j * rng.uniform(0, 7, (8, 1))) + 500
    positions[::3] = positions[::3].conj()
    positions[np.arange(8), rng.integers(6, size=8)] = np.nan
    result = superimpose_positions(positions)
    assert result.distances.max() < 1e-3
    assert not result.is_outlier.any()


def test_distances_equal_those_of_scipy():
    rng = np.random.default_rng(0)
    positions = MEAN_SHAPE + rng.normal(0, 4, (6, 6)) + 1j * rng.normal(0, 4, (6, 6))
    result = superimpose_positions(positions)
    mean = np.column_stack([result.mean.real, result.mean.imag])
    expected = [procrustes(mean, np.column_stack([row.real, row.imag]))[2] ** 0.5 for row in positions]
    assert result.distances == pytest.approx(expected)


def test_degenerate_shapes_are_not_superimposed():
    assert superimpose_positions([MEAN_SHAPE, MEAN_SHAPE * 0, np.append(MEAN_SHAPE[:2], [np.nan] * 4)]) is None


def test_ranking_is_by_relative_error_and_omits_labeled_images():
    rows = [
        make_row("large", MEAN_SHAPE, 1000, landmark_errors={"a": 5}),
        make_row("small", MEAN_SHAPE, 100, landmark_errors={"a": 2}),
        make_row("labeled", MEAN_SHAPE, given_landmarks=NAMES),
        make_row("outlier", MEAN_SHAPE, landmark_errors={"a": 0.1}),
    ]
    shapes = collect_shapes(rows, NAMES)
    assert [shape.image for shape in rank_for_labeling(shapes, shapes[2:])] == ["outlier", "small", "large"]
