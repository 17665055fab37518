#!/bin/sh
# install_tool.sh v1
# Installs certmark into an environment beside this script. It needs Python 3.11 or later.
set -eu
[ "${1:-}" = v1 ] || { echo "Usage: $0 v1" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
"${PYTHON:-python3}" -m venv "$here/.venv"
"$here/.venv/bin/python" -m pip install "$here/.."
