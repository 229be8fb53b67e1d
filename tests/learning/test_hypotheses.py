import torch
from hypothesis import given
from hypothesis import strategies as st

from hcm_torch.learning.discovery.hypotheses import compute_final_scores, select_finalists
from hcm_torch.learning.discovery.ranking import compute_rectangularity
from hcm_torch.learning.hypothesis import ObjectHypothesis
from hcm_torch.ops.transforms import make_grid


def make_hypotheses(*scores):
    return [ObjectHypothesis(torch.zeros(1, 2, 3), torch.ones(1), torch.ones(1, 1, 8, 8), score) for score in scores]


def test_clear_winner_has_no_finalists():
    hypotheses = make_hypotheses(1.5, 1.1, 1.0)
    assert select_finalists(hypotheses, 3) == []
    assert list(compute_final_scores(hypotheses, {}).values()) == [1.5, 1.1, 1.0]


def test_better_fit_decides_between_close_hypotheses():
    first, second, part = hypotheses = make_hypotheses(1.52, 1.50, 1.0)
    assert select_finalists(hypotheses, 3) == [first, second]
    assert list(compute_final_scores(hypotheses, {first: 1.97, second: 2.1})) == [second, first, part]


@given(st.lists(st.tuples(st.floats(1, 1.4), st.floats(0, 3)), min_size=2, max_size=8, unique_by=lambda pair: pair[0]))
def test_winner_is_a_finalist_and_no_hypothesis_is_lost(pairs):
    initial_scores, fits = zip(*sorted(pairs, reverse=True), strict=True)
    hypotheses = make_hypotheses(*initial_scores)
    finalists = select_finalists(hypotheses, 3)
    scores = compute_final_scores(hypotheses, dict(zip(finalists, fits, strict=False)))
    assert next(iter(scores)) in (finalists or hypotheses[:1])
    assert set(scores) == set(hypotheses)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


def test_rectangularity_separates_a_rectangle_from_a_disk(device):
    points = make_grid((64, 64), device)
    shapes = torch.stack([points.abs().amax(-1) < 20, points.norm(dim=-1) < 20])[:, None].float()
    rectangle, disk = compute_rectangularity(shapes, any_angle=False).tolist()
    assert rectangle > 1.5
    assert disk == 0
