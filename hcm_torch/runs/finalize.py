"""The last step of inference and of a merge: everything that is derived from the complete rows."""

from pathlib import Path
from typing import Any

from hcm_torch.export.jsonl import read_rows
from hcm_torch.results import Structure
from hcm_torch.runs.config import ExportSettings
from hcm_torch.runs.console import format_count, print_metrics, print_refusal, print_warning
from hcm_torch.runs.exports import list_export_outputs, make_export_context, write_exports
from hcm_torch.runs.landmark_files import print_landmark_outcome
from hcm_torch.runs.output_directory import OutputDirectory
from hcm_torch.runs.result_writer import RESULTS_FILE
from hcm_torch.runs.run_identity import DIGESTS_FILE
from hcm_torch.runs.scoring import ResultCounter, compute_metrics


def list_top_level_outputs(output_directory: Path, export: ExportSettings, has_ground_truth: bool) -> list[str]:
    """Return the files that inference writes in `output_directory`, apart from those of each image."""
    names = [RESULTS_FILE, DIGESTS_FILE, "summary.json", "report.html"]
    names += ["metrics.json"] if has_ground_truth else []
    return names + list_export_outputs(export, output_directory)


def finalize_inference(directory: OutputDirectory, structure: Structure, summary: dict[str, Any]) -> int:
    """Write the metrics, exports, report and `summary`, print the outcome, and return the exit status."""
    from hcm_torch.visualization.inference import write_inference_report

    counter = ResultCounter()
    metrics = compute_metrics(counter.count_rows(read_rows(directory.path)), summary["scored_training_images"])
    if metrics:
        directory.write_json("metrics.json", metrics)
    context = make_export_context(directory.path, summary)
    write_exports(directory, context, ExportSettings(**summary["settings"]["export"]))
    with directory.commit_writes():
        write_inference_report(
            directory.path,
            context.image_root,
            structure,
            summary["refusal"],
            metrics,
            context.landmark_names,
            summary["landmark_warnings"],
        )
    class_counts = {name: counter.class_counts[name] for name in context.classes}
    outcome_fields = {"counts": counter.counts, "class_counts": class_counts, "warnings": counter.warnings}
    directory.write_json("summary.json", summary | outcome_fields)

    counter.print_warnings(summary["settings"]["search"]["threshold"])
    for message in summary["dataset_warnings"]:
        print_warning(message)
    print_refusal(summary["refusal"])
    if context.landmark_names:
        print_landmark_outcome(read_rows(directory.path), summary["landmark_warnings"])
    if metrics:
        print_metrics(metrics)
    if len(class_counts) > 1:
        print(f"Detections by class: {', '.join(f'{count:,} {name}' for name, count in class_counts.items())}")
    print(f"Report: {directory.path / 'report.html'}")
    counts = [f"{count:,} with {outcome}" for outcome, count in counter.counts.items() if outcome != "unreadable"]
    counts += [f"{counter.counts['unreadable']:,} unreadable"] if counter.counts["unreadable"] else []
    print(f"{format_count(sum(counter.counts.values()), 'image')}: {', '.join(counts)}")
    return counter.exit_status
