"""Instance masks in COCO's compressed run-length encoding (RLE), which scans in column-major order."""

from typing import Any

import numpy as np


def encode_instances(instances: np.ndarray, instance_count: int) -> list[dict[str, Any]]:
    """Return the "area" and "segmentation" of ids 1 to `instance_count` in the label map `instances` [height, width].

    The label map is scanned once, whatever the number of instances.
    """
    if not instance_count:
        return []
    height, width = instances.shape
    starts = _find_run_starts(instances)
    runs = np.column_stack([starts, np.append(starts[1:], instances.size)])  # [run, 2] start, end
    labels = instances[starts % height, starts // height]
    order = np.argsort(labels, kind="stable")
    group_starts = np.searchsorted(labels[order], np.arange(1, instance_count + 2))
    encodings = []
    for instance_runs in np.split(runs[order], group_starts)[1:-1]:
        boundaries = instance_runs.ravel()
        run_lengths = np.diff(boundaries[boundaries < instances.size], prepend=0, append=instances.size)
        segmentation = {"size": [height, width], "counts": _compress_run_lengths(run_lengths)}
        encodings.append({"area": int(run_lengths[1::2].sum()), "segmentation": segmentation})
    return encodings


def _find_run_starts(instances: np.ndarray) -> np.ndarray:
    """Return the ascending column-major indices at which a run of equal labels starts.

    Comparing adjacent rows avoids transposing the label map, which would cost more than the rest of the encoding.
    """
    height, width = instances.shape
    rows, columns = np.divmod(np.flatnonzero(instances[1:] != instances[:-1]), width)
    wrapped_columns = np.flatnonzero(instances[0, 1:] != instances[-1, :-1]) + 1
    return np.sort(np.concatenate([[0], columns * height + rows + 1, wrapped_columns * height]))


def _compress_run_lengths(run_lengths: np.ndarray) -> str:
    """Encode alternating background and foreground `run_lengths` [run] as pycocotools' `rleToString` does.

    From the fourth run on, the value is the difference to the run two before. Each value is written in signed groups
    of five bits, least significant first, with a continuation bit and an offset of 48.
    """
    values = run_lengths.astype(np.int64)
    values[3:] -= run_lengths[1:-2]
    shifted = values[:, None] >> np.arange(0, 35, 5)  # [run, character]
    continues = (shifted >= 16) | (shifted < -16)
    is_written = np.column_stack([np.ones(len(values), bool), continues[:, :-1]])
    return ((shifted & 31) + 32 * continues + 48)[is_written].astype(np.uint8).tobytes().decode("ascii")


def decode_mask_crop(segmentation: dict[str, Any]) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the boolean mask [h, w] of an RLE `segmentation` cropped to its bounding box, and the box's (left, top).

    Only the columns of the box are decoded. An empty mask has the shape [0, 0].
    """
    height = segmentation["size"][0]
    boundaries = np.cumsum(_decompress_run_lengths(segmentation["counts"]))
    boundaries = boundaries[: len(boundaries) // 2 * 2]  # the start and end of each foreground run
    if not len(boundaries):
        return np.zeros((0, 0), bool), (0, 0)
    left = int(boundaries[0] // height)
    right = int((boundaries[-1] - 1) // height) + 1
    run_lengths = np.diff(boundaries, prepend=left * height, append=right * height)
    columns = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(-1, height)
    top, bottom = np.flatnonzero(columns.any(0))[[0, -1]].tolist()
    return columns[:, top : bottom + 1].T, (left, top)


def _decompress_run_lengths(counts: str) -> np.ndarray:
    """Invert `_compress_run_lengths`."""
    codes = np.frombuffer(counts.encode("ascii"), np.uint8).astype(np.int64) - 48
    is_last = codes < 32
    starts = np.flatnonzero(np.append(True, is_last[:-1]))
    positions = np.arange(len(codes)) - np.repeat(starts, np.diff(starts, append=len(codes)))
    digits = (codes & 31) - 32 * (is_last & (codes >= 16))
    run_lengths = np.add.reduceat(digits * 32**positions, starts)
    run_lengths[1::2] = run_lengths[1::2].cumsum()
    run_lengths[2::2] = run_lengths[2::2].cumsum()
    return run_lengths
