"""Find and read the files that `landmarks=` names, and select the annotations that count as labels."""

import codecs
import hashlib
import os
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hcm_torch.data.annotations import Annotation
from hcm_torch.data.image_io import read_image
from hcm_torch.data.labelme import load_labelme_json, parse_labelme
from hcm_torch.data.provenance import CONFIRMED_FLAG, PROVENANCE_KEY, get_provenance, has_unreviewed_points
from hcm_torch.data.tps import read_tps
from hcm_torch.errors import HcmError
from hcm_torch.files import RUN_MARKER

MAX_SCALE_RATIO = 1.01  # between the largest and smallest of scales that count as one calibration


@dataclass(frozen=True)
class LandmarkFiles:
    """The content of a set of LabelMe and TPS files."""

    annotations: list[Annotation]
    paths: list[Path]  # of the files that were used
    scales: list[tuple[Path | None, float]]  # each TPS record's image, if it was found, and units per pixel
    prediction_count: int  # of skipped exports, whose points were neither changed nor confirmed

    @property
    def common_scale(self) -> float | None:
        """The median of the scales if they agree within `MAX_SCALE_RATIO`, else None."""
        values = [scale for _, scale in self.scales]
        return statistics.median(values) if values and max(values) <= MAX_SCALE_RATIO * min(values) else None


def read_landmark_files(paths: Iterable[str | os.PathLike[str]], image_root: Path | None = None) -> LandmarkFiles:
    """Read LabelMe files, TPS files and directories of them. Raises HcmError, also if they have no labels.

    A reviewed export shows all landmarks of its image, so the last one of an image replaces that image's other
    annotations. `image_root` is searched for images that do not lie relative to their TPS file.
    """
    sources = [Path(path) for path in paths]
    annotations = []
    reviews = {}
    used_paths = []
    scales = []
    prediction_count = 0
    for path in dict.fromkeys(file.resolve() for source in sources for file in _list_files(source)):
        if path.suffix.lower() != ".json" and not _read_start(path).startswith(b"{"):
            tps = read_tps(path, image_root)
            annotations += tps.annotations
            scales += tps.scales
            prediction_count += tps.prediction_count
            if not (tps.annotations or tps.scales):
                continue
        elif has_unreviewed_points(content := load_labelme_json(path)):
            prediction_count += 1
            continue
        elif get_provenance(content) is None:
            annotations.append(parse_labelme(content, path))
        elif _has_points(content):
            annotation = parse_labelme(content, path)
            reviews[_digest_image(annotation)] = annotation
        used_paths.append(path)

    # A copy of a reference would predict itself in the leave-one-out estimate.
    distinct = {(_digest_image(annotation), annotation.points): annotation for annotation in annotations}
    annotations = [annotation for (image, _), annotation in distinct.items() if image not in reviews]
    annotations += reviews.values()
    if sources and not annotations:
        raise HcmError(f"landmarks: {_explain_missing_labels(sources, prediction_count)}")
    return LandmarkFiles(annotations, used_paths, scales, prediction_count)


def _list_files(path: Path) -> list[Path]:
    """Return `path` itself, or a directory's LabelMe and TPS files and the exported files in its subdirectories."""
    if not path.exists():
        raise HcmError(f"landmarks: {path} does not exist")
    if not path.is_dir():
        return [path]
    files = [file for file in sorted(path.glob("[!.]*")) if file.is_file() and _is_landmark_file(file)]
    files += _find_nested_exports(path)
    if not files:
        raise HcmError(f"landmarks: {path} contains no LabelMe file (*.json) and no TPS file (*.tps)")
    return files


def _is_landmark_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in (".json", ".tps") or (suffix == ".txt" and _read_start(path).upper().startswith(b"LM="))


def _find_nested_exports(directory: Path) -> Iterator[Path]:
    """The export mirrors the subdirectories of the images. Other runs' output directories are not entered."""
    for child in sorted(directory.glob("[!.]*")):
        if child.is_dir() and not child.is_symlink() and not os.path.exists(child / RUN_MARKER):
            files = [file for file in sorted(child.glob("[!.]*.json")) if file.is_file()]
            yield from (file for file in files if f'"{PROVENANCE_KEY}"'.encode() in file.read_bytes())
            yield from _find_nested_exports(child)


def _read_start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256).removeprefix(codecs.BOM_UTF8).lstrip()


def _has_points(content: dict) -> bool:
    """Malformed shapes count as points, so that the parser reports them."""
    shapes = content.get("shapes")
    return not isinstance(shapes, list) or any(
        not isinstance(shape, dict) or shape.get("shape_type") == "point" for shape in shapes
    )


def _digest_image(annotation: Annotation) -> bytes:
    """Return a digest of the pixels, which is equal for a file, a copy of it and an embedded copy."""
    return hashlib.sha256(read_image(annotation.image).pixels.tobytes()).digest()


def _explain_missing_labels(sources: list[Path], prediction_count: int) -> str:
    names = ", ".join(map(str, sources))
    if not prediction_count:
        return f"no labeled points in {names}"
    return (
        f"{names} contains only unreviewed predictions ({prediction_count:,}). To use one as a label, correct a point, "
        f'or check the flag "{CONFIRMED_FLAG}" in LabelMe, or delete the COMMENT= line of a TPS record'
    )
