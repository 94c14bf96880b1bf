#!/usr/bin/env bash
# The first boot of a producer.
# shellcheck source=../machines/common.sh
source "${0%/*}/common.sh"

install_tools
from_debian=()
if [ "$(parameter .silo)" = true ]; then
    # The first is for the running kernel, and the second follows its upgrades.
    from_debian=("linux-headers-$(uname -r)" linux-headers-cloud-amd64)
fi
install_packages "${from_debian[@]}"

# Only once, since joining adds the machine's identity to this file.
if [ ! -e has-settings ]; then
    install --mode 600 /dev/null /etc/memtrade/producer.env
    print_settings >/etc/memtrade/producer.env
    touch has-settings
fi

zone_name=$(cloud-init query v1.availability_zone)
zone_id=$(parameter ".zone_ids[\"$zone_name\"] // empty")
if [ -z "$zone_id" ]; then
    echo "This machine is in $zone_name, where the fleet has no subnet." >&2
    exit 1
fi

secret=$(parameter .enrolment_token_arn)
if ! token=$(read_secret "$secret"); then
    echo "Waiting for an enrolment token in $secret." >&2
    exit 1
fi

flags=(--zone "$zone_id" --name "$(cloud-init query v1.instance_id)")
[ "$(parameter .observe)" = false ] || flags+=(--observe)
memtrade producer join "$(parameter .broker_url)" - "${flags[@]}" <<<"$token"
finish
