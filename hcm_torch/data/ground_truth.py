"""Reader of ground-truth masks: binary, instance ids, palettes, colors, alpha, and soft or compressed versions."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from hcm_torch.data.high_bit_depth import read_high_bit_depth
from hcm_torch.data.image_file import open_image, open_stream
from hcm_torch.data.orientation import get_orientation, orient_image

VOID = -1  # The id of pixels that scores ignore.

NOISE_LEVEL = 32  # Compression moves a color by less than this, of 255. Gray values up to it can only be ids.
VOID_COLOR = (224, 224, 192)  # Pascal VOC's palette entry 255.
VOID_VALUES = (255, 65535)  # Void beside small ids, as in Pascal VOC and Cityscapes.
MAX_BAND_WIDTH = 0.04  # Of a void band around the objects, relative to the mask's longer side.


@dataclass(frozen=True)
class LabelMap:
    """A mask as indices into the table of its distinct labels."""

    indices: np.ndarray  # [h, w]
    colors: np.ndarray  # [label, 3] in 0 to 255
    values: np.ndarray | None  # [label] stored gray values or palette indices, ascending; None for RGB


def read_ground_truth(path: Path) -> np.ndarray:
    """Return signed instance ids [h, w]: 0 for background, 1 to n for instances, and `VOID`. Raises PhotoError.

    Each distinct value or color is one instance. Soft edges and compression noise are thresholded halfway between
    the background and the instance.
    """
    with open_stream(path, str(path)) as stream:
        if raster := read_high_bit_depth(stream):
            samples = raster.samples.max() - raster.samples if raster.white_is_zero else raster.samples
            ids = _convert_to_ids(samples, palette=None, is_lossy=False)
            orientation = raster.orientation
        else:
            with open_image(stream, str(path)) as image:
                image.load()
                ids = _convert_to_ids(*_get_samples(image), is_lossy=image.format in ("JPEG", "MPO"))
                orientation = get_orientation(image)
    if orientation != 1:
        ids = np.asarray(orient_image(Image.fromarray(ids.astype(np.int32)), orientation))
    return ids.astype(np.min_scalar_type(-int(ids.max(initial=0)) - 1))


def _get_samples(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the samples [h, w, channel], and the colors [256, 3] if the samples are palette indices."""
    if image.has_transparency_data and (rgba := np.asarray(image.convert("RGBA")))[..., 3].min() == 0:
        return rgba, None
    if image.mode == "P":
        palette = np.zeros(768)
        entries = image.getpalette() or []
        palette[: len(entries)] = entries
        return np.asarray(image)[..., None], palette.reshape(256, 3)
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)[..., None], None
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return np.atleast_3d(np.asarray(image.convert(mode))), None


def _convert_to_ids(samples: np.ndarray, palette: np.ndarray | None, is_lossy: bool) -> np.ndarray:
    if samples.shape[2] in (2, 4):
        alpha = samples[..., -1]
        samples = samples[..., :-1]
        if alpha.min() == 0:
            return _label_opaque_pixels(samples, alpha > alpha.max() / 2)

    labels = _build_label_map(samples, palette)
    is_flat = _find_flat_labels(labels)
    if is_lossy or _is_soft(labels, is_flat):
        return _threshold_soft_mask(labels, is_flat)
    is_void = _find_declared_void_labels(labels)
    background = _find_background_label(labels, is_void)
    is_instance = ~is_void & (np.arange(len(is_void)) != background)
    if background is not None and not is_void.any():
        is_void = _find_band_label(labels.indices, background, len(is_void))
        is_instance &= ~is_void
    return np.select([is_instance, is_void], [is_instance.cumsum(), VOID], 0).astype(np.int32)[labels.indices]


def _label_opaque_pixels(samples: np.ndarray, is_opaque: np.ndarray) -> np.ndarray:
    """Transparent pixels are background. The others form one instance per color if all colors are flat, else one."""
    labels = _build_label_map(samples, None)
    is_used = np.bincount(labels.indices[is_opaque], minlength=len(labels.colors)) > 0
    if not _find_flat_labels(labels)[is_used].all():
        return is_opaque
    is_void = (labels.colors == VOID_COLOR).all(1)
    return np.where(is_void, VOID, (is_used & ~is_void).cumsum()).astype(np.int32)[labels.indices] * is_opaque


def _build_label_map(samples: np.ndarray, palette: np.ndarray | None) -> LabelMap:
    """Index the distinct values of gray, palette or RGB `samples` [h, w, 1 or 3]."""
    samples = np.nan_to_num(samples)
    if (samples == samples[..., :1]).all():
        values = np.unique(samples[..., 0])
        indices = np.searchsorted(values, samples[..., 0])
        if palette is not None:
            return LabelMap(indices, palette[values], values)
        is_8_bit = values.max() <= 255 and (values % 1 == 0).all()
        gray_levels = values.astype(float) * (1 if is_8_bit else 255 / max(values.max(), 1))
        return LabelMap(indices, gray_levels.clip(0)[:, None].repeat(3, 1), values)
    if samples.dtype != np.uint8:
        samples = (samples.clip(0) * (255 / samples.max())).round()
    packed = samples.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    keys = np.unique(packed)
    return LabelMap(np.searchsorted(keys, packed), (keys[:, None] >> [16, 8, 0] & 255).astype(float), None)


def _find_flat_labels(labels: LabelMap) -> np.ndarray:
    """Return [label] whether a label fills areas: most of its pixels equal their right and lower neighbors."""
    indices = labels.indices[:-1, :-1]
    is_flat = (indices == labels.indices[1:, :-1]) & (indices == labels.indices[:-1, 1:])
    flat_counts = np.bincount(indices[is_flat], minlength=len(labels.colors))
    return 2 * flat_counts > np.bincount(labels.indices.ravel(), minlength=len(labels.colors))


def _is_soft(labels: LabelMap, is_flat: np.ndarray) -> bool:
    """Whether at least half of the labels between the darkest and the brightest occur only along edges."""
    if labels.values is not None and labels.values.max() <= NOISE_LEVEL and labels.colors.max() <= NOISE_LEVEL:
        return False
    if labels.values is not None and (labels.colors == VOID_COLOR).all(1).any():  # Pascal VOC's palette.
        return False
    order = np.argsort(labels.colors.sum(1), kind="stable")
    is_intermediate_flat = is_flat[order[1:-1]]
    return len(is_intermediate_flat) > 0 and bool(is_intermediate_flat.mean() <= 0.5)


def _find_declared_void_labels(labels: LabelMap) -> np.ndarray:
    """Return [label] whether a label is void by convention: `VOID_COLOR`, negative, or `VOID_VALUES` beside ids."""
    is_void = (labels.colors == VOID_COLOR).all(1)
    if labels.values is None:
        return is_void
    is_reserved = np.isin(labels.values, VOID_VALUES)
    has_small_ids = 0 < labels.values[~is_reserved].max(initial=0) <= NOISE_LEVEL
    return is_void | (labels.values < 0) | (is_reserved & has_small_ids)


def _find_background_label(labels: LabelMap, is_void: np.ndarray) -> int | None:
    """Return the label that is black or has value 0. If several or none do, the image border decides among them."""
    is_candidate = ~labels.colors.any(1)
    if labels.values is not None:
        is_candidate |= labels.values == 0
    is_candidate &= ~is_void
    if not is_candidate.any() and np.count_nonzero(~is_void) > 1:  # Such as colored objects on white.
        is_candidate = ~is_void
    return int(np.where(is_candidate, _count_border_pixels(labels), -1).argmax()) if is_candidate.any() else None


def _count_border_pixels(labels: LabelMap) -> np.ndarray:
    border = np.concatenate([labels.indices[[0, -1]].ravel(), labels.indices[:, [0, -1]].ravel()])
    return np.bincount(border, minlength=len(labels.colors))


def _find_band_label(indices: np.ndarray, background: int, label_count: int) -> np.ndarray:
    """Return [label] whether a label is a narrow band that separates the others from the background, as in a trimap."""
    if label_count < 3:
        return np.zeros(label_count, bool)
    pairs = []
    for first, second in ((indices[1:], indices[:-1]), (indices[:, 1:], indices[:, :-1])):
        is_edge = first != second
        pairs += [(first[is_edge], second[is_edge]), (second[is_edge], first[is_edge])]
    label, neighbor = np.concatenate(pairs, axis=1)  # [edge] each
    outer_lengths = np.bincount(label[neighbor == background], minlength=label_count)
    inner_lengths = np.bincount(label[neighbor != background], minlength=label_count)
    areas = np.bincount(indices.ravel(), minlength=label_count)
    is_narrow = 2 * areas <= MAX_BAND_WIDTH * max(indices.shape) * (outer_lengths + inner_lengths)
    return is_narrow & (outer_lengths > 0.9 * outer_lengths.sum()) & (inner_lengths > 0.5 * outer_lengths)


def _threshold_soft_mask(labels: LabelMap, is_flat: np.ndarray) -> np.ndarray:
    """Return ids [h, w] of a mask with soft edges or noise. Each distinct color that fills areas is an instance."""
    border_label = int(_count_border_pixels(labels).argmax())
    is_black = labels.colors.max(1) <= NOISE_LEVEL
    is_uniform = np.ptp(labels.colors, axis=0).max() <= NOISE_LEVEL
    background_color = 0 if is_black.any() or is_uniform else labels.colors[border_label]
    contrasts = np.abs(labels.colors - background_color).max(1)  # [label]

    instance_labels: list[int] = []
    areas = np.bincount(labels.indices.ravel())
    candidates = np.flatnonzero(is_flat & (contrasts > NOISE_LEVEL)).tolist()
    for label in sorted(candidates, key=lambda label: -areas[label]):
        if (np.abs(labels.colors[instance_labels] - labels.colors[label]).max(1) > NOISE_LEVEL).all():
            instance_labels.append(label)
    if len(instance_labels) <= 1:
        return (contrasts > max(contrasts.max() / 2, NOISE_LEVEL))[labels.indices]

    from scipy import ndimage

    # Edge pixels pass through other instances' colors, so each pixel takes the nearest instance interior's id.
    instance_labels.sort()
    seeds = np.zeros(labels.indices.shape, np.int32)
    for instance_id, label in enumerate(instance_labels, 1):
        is_similar = np.abs(labels.colors - labels.colors[label]).max(1) <= NOISE_LEVEL / 4
        seeds[ndimage.binary_erosion(is_similar[labels.indices], iterations=2)] = instance_id
    nearest_indices = ndimage.distance_transform_edt(seeds == 0, return_distances=False, return_indices=True)
    ids = seeds[tuple(nearest_indices)]
    thresholds = np.array([np.inf, *contrasts[instance_labels] / 2])
    return ids * (contrasts[labels.indices] > thresholds[ids])
