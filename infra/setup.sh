#!/usr/bin/env bash
# Prepares a checkout, without root, and writes only to .venv, .tools and target.
#
#   setup.sh tools            check for Python, a C compiler and Rust
#   setup.sh install EXTRA    that, then build and install into .venv if anything has changed
#   setup.sh test-servers     fetch PostgreSQL, Redis and Valkey unless they are installed, and
#                             warn of what else the tests lack
#   setup.sh bench-redis      fetch a Redis that can defragment, which Debian's cannot
set -euo pipefail
cd "$(dirname "$0")/.."

TOOLS=$PWD/.tools
RUST_NEEDED=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)

say() { printf '%s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null; }
at_least() { printf '%s\n' "$2" "$1" | sort --version-sort --check=quiet; }

# fetch NAME PACKAGE: install from conda-forge into .tools/NAME, if there is a client for that.
fetch() {
    local client
    for client in micromamba mamba conda; do
        have $client || continue
        say "Fetching $2 from conda-forge into .tools/$1"
        rm -rf "${TOOLS:?}/$1"
        mkdir -p "$TOOLS"
        $client create --yes --quiet --prefix "$TOOLS/$1" \
            --override-channels --channel conda-forge "$2" >&2 && return
    done
    return 1
}

# fetch_programs NAME PACKAGE PROGRAM...: the same, and link the programs into .tools/bin.
fetch_programs() {
    local program
    [ -x "$TOOLS/$1/bin/$3" ] || fetch "$1" "$2" || return
    mkdir -p "$TOOLS/bin"
    for program in "${@:3}"; do ln -sfn "../$1/bin/$program" "$TOOLS/bin/$program"; done
}

find_python() {
    local python
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    return 1
}

rust_is_recent_in() {
    local version
    version=$("$1/cargo" --version 2>/dev/null | cut -d' ' -f2) || return
    at_least "$version" "$RUST_NEEDED"
}

# Leaves a recent Rust on PATH or behind .tools/rust-bin, which the Makefile puts before PATH.
find_rust() {
    local directory
    have cargo && rust_is_recent_in "$(dirname "$(command -v cargo)")" && return
    for directory in "${CARGO_HOME:-${HOME:-}/.cargo}/bin" "$TOOLS/rust/bin"; do
        rust_is_recent_in "$directory" || continue
        mkdir -p "$TOOLS"
        ln -sfn "$directory" "$TOOLS/rust-bin"
        return
    done
    return 1
}

# Prints apt's package of a recent Rust, if it has one. Debian 12's is cargo-web.
recent_rust_package() {
    local package version
    # Installing one would remove a cargo that apt has installed already.
    have apt-cache && ! have cargo || return
    for package in cargo cargo-web; do
        version=$(LC_ALL=C apt-cache policy $package | sed -n 's/^ *Candidate: \([0-9.]\+\).*/\1/p')
        at_least "${version:-0}" "$RUST_NEEDED" && echo $package && return
    done
    return 1
}

can_compile_c() { echo '#include <stdlib.h>' | "${CC:-cc}" -fsyntax-only -x c - 2>/dev/null; }

check_tools() {
    local python package lacking=() packages=() commands=()
    PATH=$TOOLS/rust-bin:$PATH
    if ! python=$(find_python); then
        lacking+=("Python 3.11 or later") packages+=(python3 python3-venv)
    elif ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
        lacking+=("Python's venv") packages+=("$(basename "$python")-venv")
    fi
    can_compile_c || lacking+=("a C compiler") packages+=(build-essential)
    if ! find_rust && ! { fetch rust "rust>=$RUST_NEEDED" && find_rust; }; then
        lacking+=("Rust $RUST_NEEDED or later")
        if have rustup; then
            commands+=("rustup update stable" "rustup default stable")
        elif package=$(recent_rust_package); then
            packages+=("$package" ca-certificates)
        else
            have curl || packages+=(curl ca-certificates)
            commands+=("curl -sSf https://sh.rustup.rs | sh -s -- -y")
        fi
    fi
    [ ${#lacking[@]} -eq 0 ] && return
    if [ ${#packages[@]} -gt 0 ]; then
        local sudo="sudo "
        [ "$EUID" -ne 0 ] || sudo=""
        commands=("${sudo}apt-get update" "${sudo}apt-get install -y ${packages[*]}" "${commands[@]}")
    fi
    local needs line
    printf -v needs '%s, ' "${lacking[@]}"
    printf -v line '%s && ' "${commands[@]}"
    say "Memtrade needs ${needs%, }. Run this, then try again:"
    say "  ${line% && }"
    exit 1
}

# By content, not by date, so that switching branches or deleting a file also rebuilds.
fingerprint() {
    {
        pwd
        find . \( -name '.?*' -o -name target \) -prune -o \( -name '*.rs' -o -name 'Cargo.*' \) \
            -type f -print0 | sort -z |
            xargs -0 sha256sum pyproject.toml constraints.txt infra/hatch_build.py
    } | sha256sum
}

install() {
    local extra=$1 wanted pip=(.venv/bin/python -m pip --disable-pip-version-check)
    check_tools
    wanted=$(fingerprint)
    if .venv/bin/python -c '' 2>/dev/null && [ -e consumer-sdk/memtrade/_core.abi3.so ] &&
        grep -qsxF -e "$extra $wanted" -e "dev $wanted" .venv/installed; then
        return
    fi
    "${pip[@]}" --version >/dev/null 2>&1 || "$(find_python)" -m venv --clear .venv
    rm -f .venv/installed
    # pip would run the same build, but in silence.
    say "Building the Rust parts (minutes the first time, seconds after that)"
    PYO3_NO_PYTHON=1 PYO3_BUILD_EXTENSION_MODULE=1 cargo build --release --locked
    say "Installing memtrade[$extra] into .venv"
    pip+=(install --quiet --constraint constraints.txt)
    "${pip[@]}" hatchling editables
    "${pip[@]}" --no-build-isolation --editable ".[$extra]"
    echo "$extra $wanted" >.venv/installed
}

test_servers() {
    PATH=$PATH:$TOOLS/bin
    have initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null ||
        fetch_programs postgresql postgresql initdb postgres pg_ctl pg_isready ||
        say "No PostgreSQL, so its tests will be skipped; to run them: apt-get install postgresql"
    have redis-server || fetch_programs redis redis-server redis-server redis-cli ||
        say "No Redis, so its tests will fail; to run them: apt-get install redis-server"
    have valkey-server || fetch_programs valkey valkey-server valkey-server ||
        say "No Valkey, so its tests will be skipped; to run them, install valkey-server or micromamba"
    [ -w /dev/userfaultfd ] || [ "$EUID" -eq 0 ] || grep -qsx 1 /proc/sys/vm/unprivileged_userfaultfd ||
        say "No permission for userfaultfd, so the tests of regions will fail; to run them:" \
            "sudo setfacl -m u:\$USER:rw /dev/userfaultfd"
}

bench_redis() {
    fetch_programs redis redis-server redis-server && return
    if ! have redis-server; then
        say "The benchmarks need Redis; install micromamba, or run: apt-get install redis-server"
        exit 1
    fi
    say "Using the Redis on PATH. If it cannot defragment, it will not be at its best."
}

case ${1:-} in
tools) check_tools ;;
install) install "${2:-dev}" ;;
test-servers) test_servers ;;
bench-redis) bench_redis ;;
*)
    sed -n 's/^#   //p' infra/setup.sh >&2
    exit 2
    ;;
esac
