"""The broker's certificate, which can be renewed while it runs."""

import logging
import ssl
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from cryptography import x509

from memtrade_protocol.errors import InvalidInput

CHECK_SECONDS = 5
MAX_FILE_BYTES = 1 << 20

log = logging.getLogger(__name__)


class Certificate:
    def __init__(self, chain: Path, key: Path | None) -> None:
        """Without a file of its own, the key is in the chain's."""
        self._chain = chain.expanduser()
        self._key = (key or chain).expanduser()
        self._complaint: str | None = None
        self._load(self._read())
        self.context = self._newest
        # Called for every handshake, whether or not the client names a server.
        self.context.sni_callback = self._use_newest

    def renew(self) -> None:
        """Take up changed files. Open connections go on, and bad files change nothing."""
        try:
            if (contents := self._read()) != self._contents:
                self._load(contents)
                log.info("took up a new certificate, valid until %s", self.expires_at)
            self._complaint = None
        except InvalidInput as error:
            if str(error) != self._complaint:
                log.warning("keeping the certificate in use: %s", error)
            self._complaint = str(error)

    def _use_newest(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._newest

    def _read(self) -> tuple[bytes, bytes]:
        return _read("tls_certificate", self._chain), _read("tls_key", self._key)

    def _load(self, contents: tuple[bytes, bytes]) -> None:
        try:
            expires_at = x509.load_pem_x509_certificates(contents[0])[0].not_valid_after_utc
        except ValueError as error:
            raise InvalidInput(
                f"{self._chain} holds no PEM certificate; tls_certificate takes a file with "
                "-----BEGIN CERTIFICATE-----, such as fullchain.pem"
            ) from error
        if expires_at < datetime.now(UTC):
            raise InvalidInput(f"{self._chain} expired on {expires_at:%Y-%m-%d}; renew it")
        if b"PRIVATE KEY-----" not in contents[1]:
            raise InvalidInput(f"{self._key} holds no PEM private key; name one with tls_key")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            context.load_cert_chain(self._chain, self._key, password=self._refuse_passphrase)
        except OSError as error:
            reason = getattr(error, "reason", None)
            if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                problem = f"{self._key} is not the key of the first certificate in {self._chain}"
            else:
                cause = (reason or "damaged PEM").lower().replace("_", " ")
                problem = f"cannot use {self._chain} with {self._key}: {cause}"
            raise InvalidInput(f"{problem}; check tls_certificate and tls_key") from error
        self._newest, self._contents, self.expires_at = context, contents, expires_at

    def _refuse_passphrase(self) -> NoReturn:
        """OpenSSL would otherwise wait for one on the terminal."""
        raise InvalidInput(
            f"{self._key} has a passphrase; remove it with `openssl pkey -in OLD -out NEW`"
        )


def _read(setting: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidInput(f"cannot read {setting} {path}: {error.strerror}") from error
