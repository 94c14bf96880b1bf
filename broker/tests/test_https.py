"""A broker as it is deployed: a given operator's token, HTTPS, a proxy and JSON logs."""

import json
import os
import re
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from sqlalchemy import make_url
from typer.testing import CliRunner

from broker.tests.world import Machine, wish
from memtrade_broker.accounts import service as accounts
from memtrade_broker.database import Database
from memtrade_broker.market import Market
from memtrade_broker.settings import BrokerSettings
from memtrade_broker.tls import Certificate
from memtrade_cli.commands import broker as commands
from memtrade_protocol import models
from memtrade_protocol.client import BrokerClient
from memtrade_protocol.errors import InvalidInput, MemtradeError
from tests.support.certificates import write_certificate

SECRET = "mt_" + "5a" * 32
METRICS_TOKEN = "the-token-that-reads-the-metrics"


def run(*arguments, **options):
    return CliRunner().invoke(commands.app, arguments, catch_exceptions=False, **options).stdout


def install(database, secret=SECRET):
    arguments = ["init", "--json", "--database", database, "--operator-token-file", "-"]
    return json.loads(run(*arguments, input=f"{secret}\r\n"))


def test_replicas_install_one_token_at_once_and_never_bring_a_revoked_one_back(database):
    with closing(Market(BrokerSettings(database=database))) as market:

        def install_at_boot(_):
            with market.transaction() as tx:
                token, is_new = accounts.install_operator_token(tx, SECRET)
                return token.id, is_new

        with ThreadPoolExecutor(4) as threads:
            ids, news = zip(*threads.map(install_at_boot, range(4)), strict=True)
        assert (len(set(ids)), sum(news)) == (1, 1)
        with market.transaction() as tx:
            token, _ = accounts.install_operator_token(tx, SECRET)
            token.revoked_us = tx.now_us
            accounts.issue_token(tx, token.account_id, "consumer", None, "mt_" + "0" * 64)
    assert install(database) == {"token_id": ids[0], "installed": False, "revoked": True}
    assert install(database, "mt_" + "1" * 64)["installed"]
    for secret, cause in [("mt_" + "0" * 64, "consumer token"), (SECRET[:-1], "64 hex digits")]:
        with pytest.raises(MemtradeError, match=cause) as refusal:
            install(database, secret)
        assert secret not in str(refusal.value)


def test_bad_certificates_and_keys_are_named(tmp_path):
    chain, key = write_certificate(tmp_path)
    locked, both = tmp_path / "locked.key", tmp_path / "both.pem"
    locked.write_bytes(
        serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"passphrase"),
        )
    )
    for files, cause in [
        ((chain, tmp_path / "none"), "cannot read tls_key .*none: No such file"),
        ((key, chain), "store.key holds no PEM certificate"),
        ((chain, None), "store.crt holds no PEM private key"),
        ((chain, write_certificate(tmp_path, "other")[1]), "other.key is not the key of"),
        ((chain, locked), "locked.key has a passphrase"),
        (write_certificate(tmp_path, "old", days=-1), "old.crt expired on"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            Certificate(*files)
    with pytest.raises(InvalidInput, match=r"^bad setting: tls_key: give the path of a file[^-]*$"):
        BrokerSettings.load(tls_certificate=chain, tls_key=key.read_text())
    both.write_bytes(key.read_bytes() + chain.read_bytes())
    assert Certificate(both, None).expires_at == Certificate(chain, key).expires_at


def wait_for_line(log, text):
    deadline = time.monotonic() + 60
    while text not in log.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def use_the_market(operator, url, chain):
    """Returns every secret that this made."""
    account = operator.create_account(models.AccountCreate(name="tenant"))
    operator.deposit(account.id, models.TransferCreate(amount_nanousd=10**9))
    token = operator.create_token(account.id, models.TokenCreate(role="consumer")).secret
    machine = Machine(operator, 4)
    with BrokerClient(url, token, ca_file=chain, timeout_seconds=60) as consumer:
        consumer.create_lease(wish(1))
    return [token, machine.assigned()[0].secret]


@pytest.mark.parametrize("backend", ["postgresql"])
def test_it_serves_https_through_a_renewal_and_logs_no_secret(database, tmp_path):
    install(database)
    chain, key = write_certificate(tmp_path)
    log = tmp_path / "log"
    flags = ["--tls-certificate", chain, "--tls-key", key, "--log-format", "json"]
    flags += ["--listen", "127.0.0.1:0", "--trusted-proxies", "127.0.0.1,10.1.0.0/16"]
    settings = {"MEMTRADE_DATABASE": database, "MEMTRADE_METRICS_TOKEN": METRICS_TOKEN}
    with ExitStack() as stack:
        broker = subprocess.Popen(
            [sys.executable, "-m", "memtrade_cli", "broker", "serve", *flags],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(log.open("w")),
            text=True,
        )
        stack.enter_context(broker)
        stack.callback(broker.kill)
        url = broker.stdout.readline().split()[-1]
        assert url.startswith("https://127.0.0.1:")
        operator = stack.enter_context(BrokerClient(url, SECRET, ca_file=chain, timeout_seconds=60))
        secrets = [
            SECRET,
            make_url(database).password,
            METRICS_TOKEN,
            key.read_text().splitlines()[1],
        ]
        secrets += use_the_market(operator, url, chain)

        def connect():
            trust = ssl.create_default_context(cafile=chain)
            headers = {"Authorization": f"Bearer {SECRET}"}
            options = {"verify": trust, "headers": headers, "trust_env": False, "timeout": 60}
            return stack.enter_context(httpx.Client(base_url=url, **options))

        old = connect()
        hops = {"X-Forwarded-For": "198.51.100.1, 192.0.2.7, 10.1.2.3"}
        old.post("/v1/accounts", json={"name": "proxied"}, headers=hops).raise_for_status()
        reader = {"MEMTRADE_URL": url, "MEMTRADE_TOKEN": SECRET, "MEMTRADE_CA_FILE": str(chain)}
        (entry,) = json.loads(run("audit", "--limit", "1", "--json", env=reader))
        assert (entry["address"], entry["details"]) == ("192.0.2.7", {"name": "proxied"})
        assert "amount=$1" in run("audit", "--action", "record_deposit", "--last", "1h", env=reader)

        write_certificate(tmp_path, days=90)
        wait_for_line(log, "took up a new certificate")
        assert old.get("/readyz").is_success  # It trusts only the first, on its open connection.
        metrics = connect().get("/metrics", headers={"Authorization": f"Bearer {METRICS_TOKEN}"})
        expiry = metrics.text.split("\nmemtrade_broker_certificate_expiry_timestamp_seconds ")[1]
        assert float(expiry.split()[0]) > time.time() + 89 * 86_400

        # PostgreSQL quotes a row that it refuses, and this one holds a grant's secret.
        with (
            closing(Database(database, pool_size=1)) as opened,
            opened.begin(writes=True) as connection,
        ):
            connection.exec_driver_sql("ALTER TABLE grants ADD CHECK (secret = '') NOT VALID")
        lease = {"slabs": 1, "duration_seconds": 60}
        headers = {"Authorization": f"Bearer {secrets[-2]}"}
        assert old.post("/v1/leases", json=lease, headers=headers).status_code == 500
        wait_for_line(log, "CheckViolation")
        with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60) as plain:
            plain.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {SECRET}\r\n\r\n".encode())
        broker.terminate()
        assert broker.wait(60) == 0
    text = log.read_text()
    assert {"info", "error"} <= {json.loads(line)["level"] for line in text.splitlines()}
    assert not [secret for secret in secrets if secret.removeprefix("mt_") in text]
    assert not re.search("[0-9a-f]{64}", text)
    assert "graceful shutdown exceeded" not in text  # Three idle clients were still connected.


def test_a_half_renewed_certificate_changes_nothing(tmp_path, caplog):
    chain, key = write_certificate(tmp_path)
    certificate = Certificate(chain, key)
    first_expiry = certificate.expires_at
    new_chain, new_key = write_certificate(tmp_path, "new", days=90)
    new_chain.replace(chain)
    certificate.renew()
    certificate.renew()
    assert certificate.expires_at == first_expiry
    assert caplog.text.count("keeping the certificate") == 1
    new_key.replace(key)
    certificate.renew()
    assert certificate.expires_at > first_expiry
