"""Merging the shards of an inference run into the directory that a single run would have written."""

import json
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from hcm_torch.errors import HcmError
from hcm_torch.export.jsonl import read_rows
from hcm_torch.files import write_atomically
from hcm_torch.runs.config import ExportSettings
from hcm_torch.runs.exports import copy_shard_corrections, make_export_context
from hcm_torch.runs.finalize import finalize_inference, list_top_level_outputs
from hcm_torch.runs.input_protection import RunInput, list_path_inputs
from hcm_torch.runs.jsonl_io import read_complete_lines, read_json_object
from hcm_torch.runs.manifest import MANIFEST_VERSION, RunHeader, RunManifest, read_manifest
from hcm_torch.runs.output_directory import lock_output_directory
from hcm_torch.runs.result_writer import MASK_DIRECTORIES, RESULTS_FILE
from hcm_torch.runs.run_identity import DIGESTS_FILE
from hcm_torch.runs.shards import STRUCTURE_FILE, Shard, load_structure

PER_IMAGE_DIRECTORIES = (*MASK_DIRECTORIES, "cutouts", "crops")


def merge_shards(directories: Sequence[Path], output_directory: Path, overwrite: bool = False) -> int:
    """Merge the shards in `directories`, which are not modified, and return the exit status."""
    shards = _sort_shards(_find_shards(directories))
    if output_directory.resolve() in shards:
        raise HcmError(f"out={output_directory} is one of the shards; set out to another directory")
    summaries = [json.loads((shard / "summary.json").read_bytes()) for shard in shards]
    totals = {key: sum(summary[key] for summary in summaries) for key in ("seconds", "scored_training_images")}
    settings = summaries[0]["settings"] | {"out": str(output_directory), "shard": None}
    source_paths = {
        name: shard / name
        for shard, manifest in shards.items()
        for name in manifest.names
        if name.partition("/")[0] in PER_IMAGE_DIRECTORIES and (shard / name).is_file()
    }
    first_shard = next(iter(shards))
    header = RunHeader("infer", shards[first_shard].header.identity | {"shard": str(Shard())})
    has_ground_truth = any("metrics.json" in manifest.names for manifest in shards.values())
    planned_names = list_top_level_outputs(output_directory, ExportSettings(**settings["export"]), has_ground_truth)
    planned_names += source_paths
    list_inputs = partial(_list_merge_inputs, shards, summaries)

    with lock_output_directory(output_directory, header, planned_names, list_inputs, overwrite) as directory:
        directory.start_run(header)
        for name, source_path in source_paths.items():
            with directory.commit_writes(), write_atomically(directory.path / name) as temporary_path:
                shutil.copyfile(source_path, temporary_path)
        for name in (DIGESTS_FILE, RESULTS_FILE):
            line_groups = zip_longest(*(read_complete_lines(shard / name) for shard in shards), fillvalue=b"")
            directory.write_lines(name, chain.from_iterable(line_groups))
        summary = summaries[0] | totals | {"settings": settings}
        copy_shard_corrections(directory, make_export_context(directory.path, summary), shards)
        return finalize_inference(directory, load_structure(first_shard), summary)


def _list_merge_inputs(shards: dict[Path, RunManifest], summaries: Sequence[dict[str, Any]]) -> Iterator[RunInput]:
    """Yield the shards' files, and the inputs of the run that produced them."""
    other_inputs = set()
    for (shard, manifest), summary in zip(shards.items(), summaries, strict=True):
        yield from (RunInput(f"the shard {shard}", shard / name) for name in manifest.names)
        yield from (RunInput("data.root", Path(summary["root"], row["image"])) for row in read_rows(shard))
        other_inputs.add(("data.masks", summary["settings"]["data"]["masks"]))
        other_inputs.update(("landmarks", path) for path in summary["landmark_files"])
    for key, path in other_inputs:
        yield from list_path_inputs(key, path)


def _find_shards(directories: Sequence[Path]) -> dict[Path, RunManifest]:
    """Each of `directories` is a shard, or the parent of shards."""
    shards: dict[Path, RunManifest] = {}
    for directory in directories:
        if not directory.is_dir():
            raise HcmError(f"{directory} is not a directory")
        manifests = {path.resolve(): read_manifest(path) for path in [directory, *sorted(directory.iterdir())]}
        matches = {
            path: manifest for path, manifest in manifests.items() if manifest and STRUCTURE_FILE in manifest.names
        }
        if not matches:
            raise HcmError(f"{directory} contains no results of infer.py shard=i/n")
        shards |= matches
    return shards


def _sort_shards(shards: dict[Path, RunManifest]) -> dict[Path, RunManifest]:
    """Order `shards` by number. Raises HcmError unless they are all the shards of one run, each once and finished."""
    first_path, first_manifest = next(iter(shards.items()))
    shard_count = Shard.from_string(first_manifest.header.identity["shard"]).count
    paths_by_number: dict[int, Path] = {}
    for path, manifest in shards.items():
        if manifest.header.version != MANIFEST_VERSION:
            raise HcmError(
                f"cannot merge {path}: another version of hcm_torch wrote it; "
                "merge it with that version, or run the shard again with overwrite=true"
            )
        shard = Shard.from_string(manifest.header.identity["shard"])
        differences = first_manifest.header.find_differences(manifest.header)
        if differences := [key for key in differences if key != "shard" or shard.count != shard_count]:
            raise HcmError(
                f"{first_path} and {path} are not shards of one run: they differ in {', '.join(differences)}"
            )
        if shard.number in paths_by_number:
            raise HcmError(f"{paths_by_number[shard.number]} and {path} are both shard {shard}")
        if not _is_finished(path):
            raise HcmError(f"shard {shard} in {path} did not finish; run it again with resume=true")
        paths_by_number[shard.number] = path
    if missing_numbers := sorted(set(range(1, shard_count + 1)) - paths_by_number.keys()):
        raise HcmError(f"shard {', '.join(str(Shard(number, shard_count)) for number in missing_numbers)} is missing")
    return {path: shards[path] for _, path in sorted(paths_by_number.items())}


def _is_finished(shard: Path) -> bool:
    counts = read_json_object(shard / "summary.json").get("counts")
    return counts is not None and sum(counts.values()) == sum(1 for _ in read_complete_lines(shard / RESULTS_FILE))
