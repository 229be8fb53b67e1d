import pytest
import torch

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.features.image_batch import WarpedCrops
from hcm_torch.ops.batch import compute_soft_iou
from hcm_torch.ops.transforms import make_grid
from hcm_torch.segmentation.segmenter import SegmentationConfig, SegmentationModel, Segmenter
from hcm_torch.segmentation.shape_prior import ExemplarConfig
from hcm_torch.segmentation.solver_pool import GraphCutSolver


@pytest.mark.parametrize("iteration_count", [0, 2])
def test_mask_follows_colors_beyond_the_shape_prior_with_one_cut_more_than_its_iterations(iteration_count, device):
    points = make_grid((64, 64), device)
    shape_prior = torch.sigmoid(14 - points.norm(dim=-1))[None, None]
    expected = (points.abs().amax(-1) < 15).float()[None, None]
    noise = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    crops = WarpedCrops(20 + 50 * expected + noise, torch.ones_like(expected))
    config = SegmentationConfig(
        exemplars=ExemplarConfig(variant_count=0), zoom=1, class_color_weight=0, iteration_count=iteration_count
    )
    segmenter = Segmenter(SegmentationModel(shape_prior, torch.empty(0), torch.empty(0), config))
    flow = make_grid((32, 32), device, STRIDE)[None]
    calls = []

    def record_cut(*arguments):
        calls.append(arguments)
        return GraphCutSolver()(*arguments)

    result = segmenter.segment_crops(crops, flow, flow, torch.empty(0), torch.zeros_like(expected), record_cut)
    assert compute_soft_iou(result.masks, expected) > 0.95
    assert len(calls) == iteration_count + 1
