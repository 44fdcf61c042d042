"""The cluster's token, and the exchange by which two agents prove that they share it.

    listener: protocol, challenge
    dialer:   protocol, challenge, wants TLS, proof
    listener: verdict, proof

Each step has a fixed size, and the token itself is never sent. The dialer proves first, so a stranger who
connects learns nothing derived from the token.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import hmac
import os
import secrets
import socket
import ssl
import stat
import struct
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from aliquot.exceptions import AuthenticationError

_PROTOCOL = b"aliquot1"
_GREETING = struct.Struct("8s32s")
_RESPONSE = struct.Struct("8s32s?32s")
_VERDICT = struct.Struct("B32s")
_MIN_TOKEN, _MAX_TOKEN = 16, 4096
_TLS_VARIABLES = ("ALIQUOT_TLS_CERT", "ALIQUOT_TLS_KEY", "ALIQUOT_TLS_CA")


class _Verdict(enum.IntEnum):
    ACCEPTED = 0
    WRONG_TOKEN = 1
    TLS_MISMATCH = 2


@dataclass(frozen=True)
class Tls:
    listening: ssl.SSLContext
    dialing: ssl.SSLContext


@dataclass(frozen=True)
class Security:
    token: str = field(repr=False)
    source: str = "the token"  # Where it came from, for errors.
    tls: Tls | None = None

    @classmethod
    def from_environment(cls, *, create: bool = False) -> Security:
        """Load the token and the TLS settings. A head passes `create` to make a token if there is none."""
        if token := os.environ.get("ALIQUOT_TOKEN"):
            return cls(_checked(token, "ALIQUOT_TOKEN"), "ALIQUOT_TOKEN", _load_tls())
        path = token_path()
        if create and not path.exists():
            _create_token(path)
        return cls(_read_token(path), str(path), _load_tls())

    @property
    def job_token(self) -> str:
        """What our own clients send over HTTP to manage jobs. The cluster's token cannot be had from it."""
        return self._derive(b"jobs")

    @property
    def view_token(self) -> str:
        """What the dashboard's link carries. It opens only the routes that read."""
        return self._derive(b"view")

    def _derive(self, purpose: bytes) -> str:
        return hmac.digest(self.token.encode(), b"http " + purpose, "sha256")[:20].hex()


def token_path() -> Path:
    if named := os.environ.get("ALIQUOT_TOKEN_FILE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "aliquot", "token")


def _create_token(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):  # Of two heads that start together, the first wins.
                os.link(draft.name, path)
    except OSError as error:
        raise AuthenticationError(
            f"Could not create the cluster's token at {path}: {error.strerror}. "
            "Point ALIQUOT_TOKEN_FILE at a place that you can write."
        ) from None


def _read_token(path: Path) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            mode, data = os.fstat(file.fileno()).st_mode, file.read(4 * _MAX_TOKEN) or b""
    except OSError as error:
        raise AuthenticationError(
            f"Could not read the cluster's token from {path}: {error.strerror}. "
            "Copy the head's token file there, or name it with ALIQUOT_TOKEN_FILE."
        ) from None
    if mode & 0o077:
        raise AuthenticationError(
            f"The token file {path} has mode {stat.S_IMODE(mode):04o}, and whoever reads it can run code "
            f"on the cluster. Run: chmod 600 {path}"
        )
    return _checked(data.decode("utf-8-sig", errors="replace"), str(path))


def _checked(text: str, source: str) -> str:
    token = text.strip()
    if not (_MIN_TOKEN <= len(token) <= _MAX_TOKEN and token.isascii() and token.isprintable()):
        raise AuthenticationError(
            f"{source} does not hold a token, which is one line of {_MIN_TOKEN} to {_MAX_TOKEN} ASCII "
            "characters. Use the head's, or make one with: openssl rand -hex 32"
        )
    return token


def _load_tls() -> Tls | None:
    certificate, key, authority = paths = [os.environ.get(name, "") for name in _TLS_VARIABLES]
    if not any(paths):
        return None
    if missing := [name for name, path in zip(_TLS_VARIABLES, paths, strict=True) if not path]:
        raise AuthenticationError(f"TLS needs all of {', '.join(_TLS_VARIABLES)}. Set {missing[0]} too.")
    tls = Tls(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    for context in (tls.listening, tls.dialing):
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # Nodes come and go, so the authority vouches for them, not a name.
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_cert_chain(certificate, key, password="")
            context.load_verify_locations(authority)
        except OSError as error:
            raise AuthenticationError(
                f"Could not load the TLS certificate {certificate}, key {key} and authority {authority}: "
                f"{error}. Each must be a PEM file, and the key must have no passphrase."
            ) from None
    return tls


async def challenge(sock: socket.socket, security: Security) -> None:
    """The listener's side. Raises AuthenticationError unless the dialer holds the token."""
    loop, mine = asyncio.get_running_loop(), secrets.token_bytes(32)
    await loop.sock_sendall(sock, _GREETING.pack(_PROTOCOL, mine))
    protocol, theirs, wants_tls, proof = _RESPONSE.unpack(await read_exactly(sock, _RESPONSE.size))
    expected = _proof(security, b"dialer", mine, theirs, wants_tls)
    if protocol != _PROTOCOL or not hmac.compare_digest(proof, expected):
        await loop.sock_sendall(sock, _VERDICT.pack(_Verdict.WRONG_TOKEN, b""))
        raise AuthenticationError("The peer does not hold the cluster's token.")
    verdict = _Verdict.ACCEPTED if wants_tls == bool(security.tls) else _Verdict.TLS_MISMATCH
    await loop.sock_sendall(
        sock, _VERDICT.pack(verdict, _proof(security, b"listener", mine, theirs, verdict))
    )
    if verdict != _Verdict.ACCEPTED:
        raise AuthenticationError("Only one of the two ends uses TLS.")


async def respond(sock: socket.socket, security: Security, peer: str) -> None:
    """The dialer's side. Raises AuthenticationError unless both ends hold the token."""
    protocol, theirs = _GREETING.unpack(await read_exactly(sock, _GREETING.size))
    if protocol != _PROTOCOL:
        raise AuthenticationError(
            f"What listens at {peer} greets with {protocol!r}, not {_PROTOCOL!r}. Check the address, "
            "and that it runs this version of aliquot."
        )
    mine, wants_tls = secrets.token_bytes(32), bool(security.tls)
    response = _RESPONSE.pack(
        _PROTOCOL, mine, wants_tls, _proof(security, b"dialer", theirs, mine, wants_tls)
    )
    await asyncio.get_running_loop().sock_sendall(sock, response)
    verdict, proof = _VERDICT.unpack(await read_exactly(sock, _VERDICT.size))
    if not hmac.compare_digest(proof, _proof(security, b"listener", theirs, mine, verdict)):
        raise AuthenticationError(
            f"The token in {security.source} is not the one that {peer} holds. "
            "Copy the head's token file here, or name it with ALIQUOT_TOKEN_FILE."
        )
    if verdict != _Verdict.ACCEPTED:
        raise AuthenticationError(
            f"{peer} {'does not use' if wants_tls else 'uses'} TLS, unlike this machine. "
            f"Set {', '.join(_TLS_VARIABLES)} on every node or on none."
        )


def _proof(security: Security, role: bytes, listeners: bytes, dialers: bytes, statement: int) -> bytes:
    transcript = _PROTOCOL + listeners + dialers + bytes([statement]) + role
    return hmac.digest(security.token.encode(), transcript, "sha256")


async def read_exactly(sock: socket.socket, size: int) -> bytes:
    """Never reads ahead, so the socket can be handed on afterwards."""
    data = b""
    while len(data) < size:
        chunk = await asyncio.get_running_loop().sock_recv(sock, size - len(data))
        if not chunk:
            raise ConnectionResetError("the other end closed the connection")
        data += chunk
    return data
