# shellcheck shell=bash
# Sourced by check.sh and apply-to-moto.sh. Finds Terraform and its providers, keeps them away from
# any real account, and copies the configuration to $SCRATCH so that the checkout stays clean.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

ROOT=$(cd ../.. && pwd)
TOOLS=$ROOT/.tools
PROVIDERS=(terraform-provider-aws=6.46.0 terraform-provider-random=3.9.0)

say() { printf '%s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null; }

# fetch NAME PACKAGE...: install from conda-forge into .tools/NAME, unless just those are there.
fetch() {
    local prefix=$TOOLS/$1 client
    shift
    grep -qsxF "$*" "$prefix/installed" && return
    for client in micromamba mamba conda; do
        have $client || continue
        say "Fetching $* from conda-forge into ${prefix#"$ROOT"/}"
        rm -rf "$prefix"
        mkdir -p "$TOOLS"
        $client create --yes --quiet --prefix "$prefix" \
            --override-channels --channel conda-forge "$@" >&2 || continue
        echo "$*" >"$prefix/installed"
        return
    done
    return 1
}

terraform_is_recent() {
    local version
    version=$(terraform version 2>/dev/null | sed -n '1s/^Terraform v//p') || return
    printf '%s\n' 1.11 "$version" | sort --version-sort --check=quiet
}

SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT
tar --create --exclude .terraform --exclude '*.tfstate*' --exclude '*.tfvars*' \
    --exclude .terraform.lock.hcl --exclude '*override.tf' . | tar --extract --directory "$SCRATCH"

unset "${!AWS_@}" "${!TF_@}"
export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_EC2_METADATA_DISABLED=true
export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null
export AWS_ENDPOINT_URL=http://127.0.0.1:1
export CHECKPOINT_DISABLE=1 TF_IN_AUTOMATION=1 TF_INPUT=0 TF_CLI_CONFIG_FILE=$SCRATCH/terraform.rc

if fetch terraform-providers "${PROVIDERS[@]}"; then
    printf 'provider_installation {\n  filesystem_mirror { path = "%s" }\n}\n' \
        "$TOOLS/terraform-providers/plugins" >"$TF_CLI_CONFIG_FILE"
else
    say "Taking the providers from the Terraform registry"
    mkdir -p "$TOOLS/terraform-cache"
    printf 'plugin_cache_dir = "%s"\nplugin_cache_may_break_dependency_lock_file = true\n' \
        "$TOOLS/terraform-cache" >"$TF_CLI_CONFIG_FILE"
fi

if ! terraform_is_recent; then
    if ! fetch terraform terraform=1.15.5; then
        say "This needs Terraform 1.11 or later. Install it, or micromamba to have it fetched."
        exit 1
    fi
    PATH=$TOOLS/terraform/bin:$PATH
fi
