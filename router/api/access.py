"""The API keys, the TLS files and the limits, which both ports share."""

import codecs
import hmac
import ssl
from pathlib import Path

from paceline.proto.control_pb2 import RouterRole
from paceline.proto.system.errors import StartupError

MAX_REQUEST_BYTES = 8 << 20  # as a gRPC message
# Agents send every screenshot of a history again with each turn, though the model sees none.
MAX_BODY_BYTES = 64 << 20
MAX_HEAD_BYTES = 64 << 10
HEAD_SECONDS = 20
BODY_SECONDS = 60
BODY_BYTES_PER_SECOND = 256 << 10  # each so many that arrive over HTTP earn one more second
KEEP_ALIVE_SECONDS = 10  # proxies commonly hang up after 30 or 60 silent ones
DEAF_SECONDS = 300  # a peer that takes nothing for so long is gone
RETRY_AFTER_SECONDS = 1
WRONG_BEARER_KEY = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
WRONG_ADMIN_KEY = "this route takes only the --admin-key; send it as 'Authorization: Bearer KEY'"


def bearer_key(authorization: str) -> str:
    """Empty if the header holds none."""
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def tenant_of(role: RouterRole, key: str) -> int | None:
    """A number for each key, by which caches are kept apart. None if the key is wrong."""
    if not role.api_keys:
        return 0
    keys = enumerate([*role.api_keys, role.admin_key])
    return next((number for number, right in keys if _matches(key, right)), None)


def is_admin(role: RouterRole, key: str) -> bool:
    return _matches(key, role.admin_key)


def _matches(given: str, right: str) -> bool:
    return bool(right) and hmac.compare_digest(given.encode(errors="replace"), right.encode())


def read_tls_files(role: RouterRole) -> tuple[bytes, bytes]:
    """The private key and the certificate chain, once they are known to belong together."""
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(role.tls_cert, role.tls_key, password="")
        return _read_pem(role.tls_key), _read_pem(role.tls_cert)
    except OSError as error:
        raise StartupError(
            f"--tls-cert {role.tls_cert} and --tls-key {role.tls_key} must be a PEM certificate "
            f"and its unencrypted key: {error.strerror}"
        ) from None


def _read_pem(path: str) -> bytes:
    """OpenSSL skips a byte-order mark, and gRPC does not."""
    return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
