import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from hcm_torch.export.measurements import compute_feret_diameter
from hcm_torch.export.polygons import join_rings, trace_polygons
from hcm_torch.export.rle import encode_instances

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def encode_mask(mask):
    return encode_instances(mask.astype(np.uint8), 1)[0]["segmentation"]


def rasterize_polygons(polygons, shape):
    encodings = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], *shape)
    return coco_mask.decode(coco_mask.merge(encodings)).astype(bool)


def test_holes_and_separate_components_are_preserved():
    rows, columns = np.ogrid[:200, :300]
    radii = np.hypot(rows - 100, columns - 90)
    mask = ((radii > 40) & (radii < 85)) | (np.hypot(rows - 30, columns - 290) < 45)
    polygons = trace_polygons(encode_mask(mask))
    assert len(polygons) == 2
    assert sum(map(len, polygons)) < 150
    for candidate in (polygons, [join_rings(polygons)]):
        raster = rasterize_polygons(candidate, mask.shape)
        assert (raster & mask).sum() / (raster | mask).sum() > 0.985
        assert np.argwhere(raster[:, :200]).mean(0) == pytest.approx([100, 90], abs=0.2)  # no half-pixel offset


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)), st.sampled_from([1, 20]))
def test_any_mask_gives_valid_polygons_inside_the_image(cells, zoom):
    mask = cells.repeat(zoom, 0).repeat(zoom, 1)
    polygons = trace_polygons(encode_mask(mask))
    assert bool(polygons) == mask.any()
    for polygon in polygons:
        assert len(np.unique(polygon, axis=0)) >= 3
        assert (polygon >= 0).all()
        assert (polygon <= mask.shape[::-1]).all()
    if zoom > 1 and polygons:
        assert (rasterize_polygons(polygons, mask.shape) != mask).sum() < 0.06 * mask.sum()


@pytest.mark.parametrize("degrees", [0, 30, 90, 135])
def test_feret_diameter_of_an_ellipse_is_its_major_axis(degrees):
    rows, columns = np.ogrid[:300, :300]
    points = ((columns - 150) + 1j * (rows - 150)) * np.exp(1j * np.radians(degrees))
    mask = np.hypot(points.real / 120, points.imag / 40) < 1
    assert compute_feret_diameter(encode_mask(mask)) == pytest.approx(240, abs=1.5)
