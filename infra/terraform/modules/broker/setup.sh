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
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650 \
        -subj /CN=memtrade-broker -out $CERTIFICATE -keyout $KEY
}

write_environment() {
    local password metrics_token user place
    password=$(read_secret "$(parameter .secret_arns.database_password)")
    metrics_token=$(read_secret "$(parameter .secret_arns.metrics_token)")
    user=$(parameter .database.user)
    place=$(parameter '.database | "\(.endpoint)/\(.name)"')
    install --mode 600 /dev/null $ENVIRONMENT
    {
        echo "MEMTRADE_DATABASE=postgresql://$user:$password@$place?sslmode=verify-full&sslrootcert=$DATABASE_CA"
        echo "MEMTRADE_METRICS_TOKEN=$metrics_token"
        echo "MEMTRADE_TLS_CERTIFICATE=$CERTIFICATE"
        echo "MEMTRADE_TLS_KEY=$KEY"
        parameter '"AWS_REGION=\(.region)"'
        print_settings
    } >$ENVIRONMENT
}

# Builds or migrates the schema. Replicas that start together take turns on the database's lock.
initialise_database() {
    local token
    token=$(read_secret "$(parameter .secret_arns.operator_token)")
    memtrade broker init --operator-token-file - <<<"$token"
}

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
