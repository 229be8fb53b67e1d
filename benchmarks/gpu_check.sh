#!/usr/bin/env bash
# Check CUDA against the CPU, run a sweep, and time both kinds of evidence, in under ten minutes and with no network.
# DINOv2's weights must be in the Hugging Face cache. PYTHON names the interpreter.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device")' || exit
output_directory=$(mktemp -d)
trap 'rm -r "$output_directory"' EXIT

status=0
run_step() {
    timeout $((SECONDS < 580 ? 580 - SECONDS : 1)) "$python" "$@" || status=$?
}
run_step -m pytest -q -rfEP --tb=short -k cuda \
    tests/{devices,ops,features,model,parsing,segmentation,detection,landmarks,learning,api}
run_step train.py -m seed=0,1,2 evidence=edges,dinov2 device=cuda hydra/launcher=joblib "out=$output_directory"
cat "$output_directory/sweep.csv"
run_step -m benchmarks.speed --on cuda --tables learning inference --evidence edges dinov2
run_step -m benchmarks.speed --on cuda --tables sizes interfaces components --quick
echo "Exit status $status after $SECONDS s"
exit $status
