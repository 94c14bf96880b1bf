#!/usr/bin/env bash
# Builds the Debian packages into dist/. `--help` lists the options; docs/installing.md has the rest.
set -euo pipefail
cd "$(dirname "$0")/../.."
exec .venv/bin/python -m infra.deb.build "$@"
