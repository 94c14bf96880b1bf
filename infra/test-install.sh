#!/usr/bin/env bash
# Installs Memtrade as users do, from a wheel and from a git URL, and runs it outside the checkout.
# The wheel is built from the working tree by way of the sdist; the git URL installs HEAD.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# A copy of the checkout's build spares compiling the dependencies again. It is a copy because
# Cargo goes by file dates, and would take a build of other sources for the checkout's own.
mkdir "$scratch/target"
cp -a "${CARGO_TARGET_DIR:-target}/release" "$scratch/target/"
export CARGO_TARGET_DIR=$scratch/target

mapfile -t crates < <(cargo tree --locked --workspace --depth 0 --prefix none | awk 'NF { print $1 }')
forget_our_crates() { cargo clean --quiet --release "${crates[@]/#/--package=}"; }

# Optimising would take minutes and prove nothing here. Builds happen below this file.
mkdir "$scratch/.cargo" "$scratch/builds"
printf '[profile.release.package.%s]\nopt-level = 0\ncodegen-units = 16\n' "${crates[@]}" \
    >"$scratch/.cargo/config.toml"
export TMPDIR=$scratch/builds

.venv/bin/python -m venv "$scratch/venv"
pip() { "$scratch/venv/bin/pip" --quiet --disable-pip-version-check "$@"; }
install() { pip install --constraint constraints.txt "$1"; }

# Runs a program of the new environment with nothing of the checkout in reach.
outside() { (cd "$scratch" && env -u PYTHONPATH PATH=/usr/bin:/bin "venv/bin/$1" "${@:2}"); }

fail() {
    echo "test-install: $*" >&2
    exit 1
}

echo "== The base install of a wheel"
forget_our_crates
.venv/bin/python -m build --no-isolation --outdir "$scratch/dist" "$checkout" >"$scratch/log" 2>&1 ||
    fail "the wheel did not build: $(tail -n 30 "$scratch/log")"
wheel=$(echo "$scratch"/dist/*.whl)
install "$wheel"
for package in fastapi statsmodels; do
    if pip show $package 2>/dev/null; then
        fail "the base install pulled $package"
    fi
done
outside python -c 'import memtrade; memtrade.Client'
outside memtrade --help >/dev/null
for command in "demo" "broker serve"; do
    # shellcheck disable=SC2086
    complaint=$(outside memtrade $command 2>&1) && fail "$command ran without its extra"
    [[ $complaint == error:*"pip install"* ]] || fail "$command named no install line: $complaint"
done

echo "== The wheel with every extra"
install "${wheel}[all]"
outside memtrade demo --time-limit 2s

echo "== The git URL"
forget_our_crates
pip uninstall --yes memtrade
install "memtrade[all] @ git+file://localhost${checkout// /%20}"
outside memtrade demo --time-limit 2s
