"""hcm-merge: merge the shards of an inference run into the directory that a single run would have written."""

import argparse
import sys
from pathlib import Path

from hcm_torch.errors import HcmError
from hcm_torch.runs.exit_status import run_and_exit
from hcm_torch.runs.merge import merge_shards

USAGE = "hcm-merge DIRECTORY... out=MERGED [overwrite=true]"
EXAMPLES = """examples:
  hcm-merge part1 part2 part3 out=MERGED    the output directories of infer.py shard=1/3, 2/3 and 3/3
  hcm-merge SHARDS out=MERGED               their parent directory, such as a sweep's"""


def run_merge_command(arguments: list[str]) -> int:
    """Merge as `arguments` specify, and return the exit status."""
    parser = argparse.ArgumentParser("hcm-merge", USAGE, __doc__, EXAMPLES, [], argparse.RawTextHelpFormatter)
    parser.add_argument("values", nargs="+", help=argparse.SUPPRESS)
    values = parser.parse_args(arguments).values
    outputs = [value.removeprefix("out=") for value in values if value.startswith("out=")]
    overwrite_values = [value.removeprefix("overwrite=") for value in values if value.startswith("overwrite=")]
    directories = [Path(value) for value in values if not value.startswith(("out=", "overwrite="))]
    if len(outputs) != 1 or not outputs[0] or not directories:
        raise HcmError(f"expected the shards' directories and one output directory: {USAGE}")
    overwrite = overwrite_values[-1].lower() if overwrite_values else "false"
    if overwrite not in ("true", "false"):
        raise HcmError(f"overwrite={overwrite} is invalid: expected true or false")
    return merge_shards(directories, Path(outputs[0]).expanduser(), overwrite == "true")


def main() -> None:
    run_and_exit(lambda: run_merge_command(sys.argv[1:]))


if __name__ == "__main__":
    main()
