#!/bin/sh
# prepare_instance.sh v1 CATEGORY MODEL.onnx PROPERTY.vnnlib
# Reads both files, and fails for an instance that certmark refuses, so that it is skipped.
set -eu
[ "${1:-}" = v1 ] && [ $# -eq 4 ] || { echo "Usage: $0 v1 CATEGORY MODEL PROPERTY" >&2; exit 2; }
here=$(dirname "$0")
PATH="$here/.venv/bin:$PATH" exec python3 "$here/instance.py" "$3" "$4"
