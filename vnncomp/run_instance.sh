#!/bin/sh
# run_instance.sh v1 CATEGORY MODEL.onnx PROPERTY.vnnlib RESULTS TIMEOUT
# The category is not used: the search chooses its own strategy.
set -eu
[ "${1:-}" = v1 ] && [ $# -eq 6 ] ||
    { echo "Usage: $0 v1 CATEGORY MODEL PROPERTY RESULTS TIMEOUT" >&2; exit 2; }
here=$(dirname "$0")
PATH="$here/.venv/bin:$PATH" exec python3 "$here/instance.py" "$3" "$4" "$5" "$6"
