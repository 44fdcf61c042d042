"""Addresses as text, which Ray handles in its native core."""

from types import SimpleNamespace

from aliquot.util import get_node_ip_address

# Serve's replicas can call each other by gRPC, with Ray's defaults for these.
config = SimpleNamespace(
    grpc_client_keepalive_time_ms=lambda: 300_000, grpc_client_keepalive_timeout_ms=lambda: 120_000
)


def is_ipv6(host: str) -> bool:
    return ":" in host


def is_localhost(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", "::1")


def build_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if is_ipv6(host) else f"{host}:{port}"


def parse_address(address: str) -> tuple[str, str] | None:
    """The host and the port, or None if there is no port."""
    host, colon, port = address.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        return host[1:-1], port
    return (host, port) if colon and not is_ipv6(host) else None


def get_localhost_ip() -> str:
    return "::1" if is_ipv6(get_node_ip_address()) else "127.0.0.1"


def get_all_interfaces_ip() -> str:
    return "::" if is_ipv6(get_node_ip_address()) else "0.0.0.0"
