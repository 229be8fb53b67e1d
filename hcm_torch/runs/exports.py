"""Write the exports that are derived from a run's complete rows and its summary.

They are rebuilt at the end of every run, resume and merge, so all three give the same files.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hcm_torch.export.coco import write_coco
from hcm_torch.export.context import ExportContext
from hcm_torch.export.csv_export import write_csv
from hcm_torch.export.jsonl import read_rows
from hcm_torch.export.labelme import copy_edited_file, find_edited_file, get_labelme_path, write_labelme_files
from hcm_torch.export.tps import write_tps
from hcm_torch.export.yolo import write_yolo_dataset
from hcm_torch.runs.config import ExportSettings
from hcm_torch.runs.console import format_count, print_warning
from hcm_torch.runs.edited_files import EXPORT_DIGESTS_FILE, compute_export_digests
from hcm_torch.runs.jsonl_io import read_json_object
from hcm_torch.runs.output_directory import OutputDirectory


def list_export_outputs(export: ExportSettings, output_directory: Path) -> list[str]:
    """Return the files that must be writable before a run starts.

    Any file in the splits of `yolo/` is included: if it stayed, it would become a part of the new data set.
    """
    is_enabled = {
        "coco.json": export.coco or export.coco_polygons,
        "detections.csv": export.csv,
        "landmarks.tps": export.tps,
        "yolo/data.yaml": export.yolo,
    }
    names = [name for name, enabled in is_enabled.items() if enabled]
    for pattern in ("pose/data.yaml", "**/train/[!.]*", "**/val/[!.]*") if export.yolo else ():
        names += [path.relative_to(output_directory).as_posix() for path in (output_directory / "yolo").glob(pattern)]
    return names


def make_export_context(output_directory: Path, summary: dict[str, Any]) -> ExportContext:
    return ExportContext(
        output_directory=output_directory,
        image_root=Path(summary["root"]),
        landmark_names=summary["landmark_names"],
        class_names=summary["settings"]["classes"],
        default_scale=summary["scale"],
        image_scales=summary["image_scales"],
    )


def write_exports(directory: OutputDirectory, context: ExportContext, export: ExportSettings) -> None:
    """Write each export that `export` enables."""
    if export.yolo:
        directory.remove_outputs("yolo/")  # Another seed moves images between the splits.
    paths = []
    with directory.commit_writes():
        if export.coco or export.coco_polygons:
            write_coco(context, export.coco_polygons)
        if export.csv:
            write_csv(context)
        if export.tps:
            paths.append(write_tps(context))
        if export.labelme:
            write_labelme_files(context)
        if export.yolo:
            paths += write_yolo_dataset(context, export.seed)
    if paths:
        earlier_digests = read_json_object(directory.path / EXPORT_DIGESTS_FILE)
        directory.write_json(EXPORT_DIGESTS_FILE, earlier_digests | compute_export_digests(directory.path, paths))
    if export.labelme or export.yolo:
        _print_edited_count(context, export.yolo)
    if (export.csv or export.tps) and context.image_scales and context.default_scale is None:
        _warn_about_missing_scales(context)


def copy_shard_corrections(directory: OutputDirectory, context: ExportContext, shards: Iterable[Path]) -> None:
    """Copy the edited LabelMe files of `shards` to the merged run, unless it has an edited file of the same image."""
    for shard in shards:
        shard_context = replace(context, output_directory=shard)
        for row in read_rows(shard):
            if row.get("error") or not (source := find_edited_file(shard_context, row)):
                continue
            destination = get_labelme_path(context, row)
            if find_edited_file(context, row):
                print_warning(f"{destination} has edits, so it was not replaced by {source}")
                continue
            with directory.commit_writes():
                copy_edited_file(source, destination, context.get_image_path(row))


def _print_edited_count(context: ExportContext, is_used_for_yolo: bool) -> None:
    rows = read_rows(context.output_directory)
    if count := sum(bool(find_edited_file(context, row)) for row in rows if not row.get("error")):
        usage = ", and used in yolo/ instead of the predictions" if is_used_for_yolo else ""
        print(f"{format_count(count, 'edited file')} in labelme/ kept{usage}")


def _warn_about_missing_scales(context: ExportContext) -> None:
    rows = read_rows(context.output_directory)
    if count := sum(context.get_scale(row) is None for row in rows if row["detections"]):
        print_warning(
            f"the TPS records have different scales, and none for {format_count(count, 'image')}: their measurements "
            "are empty, and landmarks.tps is in pixels. Give each image a record with SCALE=, or set export.scale"
        )
