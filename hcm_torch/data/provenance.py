"""Digests that distinguish exported predictions from annotations that a user edited or confirmed.

An export stores digests of its own content. They cover values, not bytes, so that saving a file in a labeling tool
without editing it leaves them valid. LabelMe preserves unknown top-level keys when it saves.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

PROVENANCE_KEY = "hcm_torch"  # the top-level key of an exported LabelMe file
CONFIRMED_FLAG = "confirmed"  # LabelMe shows an image flag as a checkbox
TPS_COMMENT_PREFIX = "hcm_torch prediction "  # followed by the digest of the record's coordinates


def make_provenance(shapes: list[dict[str, Any]], landmark_names: Sequence[str], image_path: Path) -> dict[str, Any]:
    """Return the value of `PROVENANCE_KEY` for an exported LabelMe file with `shapes`."""
    return {
        "shapes_digest": _digest_shapes(shapes),
        "points_digest": _digest_points(shapes),
        "landmark_names": list(landmark_names),
        "image_path": str(image_path),
    }


def get_provenance(content: Any) -> dict[str, Any] | None:
    """Return the provenance in a LabelMe file's JSON `content`, or None if the file is not an export."""
    provenance = content.get(PROVENANCE_KEY) if isinstance(content, dict) else None
    return provenance if isinstance(provenance, dict) else None


def has_unreviewed_points(content: Any) -> bool:
    """Return whether `content` is an export that is not confirmed and whose points are all as exported."""
    try:
        is_confirmed = (content.get("flags") or {}).get(CONFIRMED_FLAG)
        return not is_confirmed and content[PROVENANCE_KEY]["points_digest"] == _digest_points(content["shapes"])
    except (AttributeError, KeyError, TypeError, ValueError):
        return False


def is_unedited_labelme_export(path: Path) -> bool:
    """Return whether `path` is an export without any edit. Only such a file may be replaced or deleted."""
    try:
        content = json.loads(path.read_bytes())
        has_annotations = _list_set_flags(content) or content.get("description")
        return not has_annotations and content[PROVENANCE_KEY]["shapes_digest"] == _digest_shapes(content["shapes"])
    except (OSError, AttributeError, KeyError, TypeError, ValueError):
        return False


def make_tps_comment(positions: Iterable[Sequence[float]]) -> str:
    """Return the `COMMENT=` value that marks a TPS record with these (x, y) `positions` as a prediction."""
    return TPS_COMMENT_PREFIX + _compute_digest(_format_positions(positions))


def _digest_points(shapes: list[dict[str, Any]]) -> str:
    points = [shape for shape in shapes if shape["shape_type"] == "point"]
    return _compute_digest(sorted([str(point["label"]), *_format_positions(point["points"])] for point in points))


def _digest_shapes(shapes: list[dict[str, Any]]) -> str:
    values = [
        [str(shape.get(key) or "") for key in ("label", "shape_type", "group_id", "description")]
        + _list_set_flags(shape)
        + _format_positions(shape["points"])
        for shape in shapes
    ]
    return _compute_digest(sorted(values))


def _list_set_flags(content: dict[str, Any]) -> list[str]:
    return sorted(name for name, is_set in (content.get("flags") or {}).items() if is_set)


def _format_positions(positions: Iterable[Sequence[float]]) -> list[str]:
    """Exports have two decimals, so rounding to hundredths undoes a tool's conversion to float32."""
    return [f"{round(100 * float(x))} {round(100 * float(y))}" for x, y in positions]


def _compute_digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
