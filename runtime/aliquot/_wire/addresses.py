"""HOST:PORT, as users write it."""

import socket

SHORTEST_LEASE, LONGEST_LEASE = 2, 86_400  # In seconds, for a node.
DEFAULT_PORT = 7379
DEFAULT_HTTP_PORT = 8265


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(
            f"{address!r} is not an address. Write HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT}, "
            "as `aliquot start --head` prints it."
        )
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> list[str]:
    """The host's IP addresses, IPv4 first."""
    try:
        found = socket.getaddrinfo(host.removeprefix("[").removesuffix("]"), 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConnectionError(f"The host {host!r} is not known here: {error}. Check its spelling.") from None
    return sorted((str(entry[4][0]) for entry in found), key=lambda ip: ":" in ip)
