"""Ray's token, which guards the gRPC port that every replica of Serve opens.

That port unpickles what it is sent, so the token is always required. It is a random one in the runtime's
key-value store: any process of the runtime can read it, and no other.
"""

import enum
import functools
import hmac
import secrets

from aliquot._client import current
from aliquot._client.client import Client
from aliquot.util import kv

_NAMESPACE, _KEY = "aliquot.serve", "token"


class AuthenticationMode(enum.Enum):
    DISABLED = 0
    TOKEN = 1


class AuthenticationTokenLoader:
    @classmethod
    def instance(cls) -> "AuthenticationTokenLoader":
        return cls()

    def has_token(self) -> bool:
        return current.context is not None

    def get_token_for_http_header(self) -> dict[str, str]:
        return {"authorization": _header_of(current.client())}


def get_authentication_mode() -> AuthenticationMode:
    return AuthenticationMode.TOKEN


def is_k8s_token_auth_enabled() -> bool:
    return False


def validate_authentication_token(header: str) -> bool:
    return hmac.compare_digest(header.encode(), _header_of(current.client()).encode())


@functools.lru_cache(maxsize=1)
def _header_of(client: Client) -> str:
    kv.put(_KEY, secrets.token_hex(32), overwrite=False, namespace=_NAMESPACE)
    token = kv.get(_KEY, namespace=_NAMESPACE)
    assert token is not None
    return f"Bearer {token.decode()}"
