#!/usr/bin/env bash
# The first boot of a broker replica.
# shellcheck source=../machines/common.sh
source "${0%/*}/common.sh"

DATABASE_CA=/etc/memtrade/database-ca.pem
CERTIFICATE=/etc/memtrade/broker.crt
KEY=/etc/memtrade/broker.key
ENVIRONMENT=/etc/memtrade/broker.env

fetch_database_ca() {
    local region
    region=$(parameter .region)
    curl --fail --silent --show-error --max-time 60 --output $DATABASE_CA \
        "https://truststore.pki.rds.amazonaws.com/$region/$region-bundle.pem"
}

# The load balancer encrypts to its targets, but does not check their certificates.
make_certificate() {
    install --mode 640 --group memtrade /dev/null $KEY
    openssl req -x509 -newkey rsa:2048 -noenc -days 3650 -subj /CN=memtrade-broker \
        -out $CERTIFICATE -keyout - >$KEY
}

# Single quotes mean the same to systemd and to the shell, and both read this file.
write_environment() {
    local password user place
    password=$(read_secret "$(parameter .database_password_arn)")
    user=$(parameter .database.user)
    place=$(parameter '.database | "\(.endpoint)/\(.name)"')
    install --mode 600 /dev/null $ENVIRONMENT
    {
        echo "MEMTRADE_DATABASE='postgresql://$user:$password@$place?sslmode=verify-full&sslrootcert=$DATABASE_CA'"
        echo "MEMTRADE_TLS_CERTIFICATE=$CERTIFICATE"
        echo "MEMTRADE_TLS_KEY=$KEY"
        parameter '"AWS_REGION=\(.region)"'
        parameter '.settings | to_entries[] | "MEMTRADE_\(.key | ascii_upcase)=\(.value | @sh)"'
    } >$ENVIRONMENT
}

# Builds or migrates the schema. Replicas that start together take turns on the database's lock.
initialise_database() (
    token=$(read_secret "$(parameter .operator_token_arn)")
    set -a
    # shellcheck source=/dev/null
    source $ENVIRONMENT
    runuser --user memtrade -- memtrade broker init --config /etc/memtrade/broker.toml \
        --operator-token-file - <<<"$token"
)

install_tools
# shellcheck disable=SC2119 # A broker needs nothing more from Debian.
install_packages
fetch_database_ca
make_certificate
write_environment
initialise_database
systemctl enable memtrade-broker.service
systemctl restart memtrade-broker.service
finish
