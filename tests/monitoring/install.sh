#!/usr/bin/env bash
# Installs what these tests run: Debian's packages, and Prometheus and moto into .tools.
set -euo pipefail
cd "$(dirname "$0")/../.."

needed=(faketime locales openssl procps sysstat)
if ! dpkg --status "${needed[@]}" >/dev/null 2>&1; then
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes)
    [ "$EUID" -eq 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --no-install-recommends "${needed[@]}"
fi
# Installed, these would start as services that listen on every address.
if [ ! -x .tools/prometheus/usr/bin/prometheus ]; then
    mkdir -p .tools/prometheus
    (cd .tools/prometheus && apt-get download prometheus prometheus-node-exporter)
    for package in .tools/prometheus/*.deb; do
        dpkg --extract "$package" .tools/prometheus && rm "$package"
    done
fi
if [ ! -x .tools/moto/bin/moto_server ]; then
    "${PYTHON:-python3}" -m venv .tools/moto
    .tools/moto/bin/pip --disable-pip-version-check install --quiet 'moto[server]==5.2.7'
fi
