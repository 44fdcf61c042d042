"""Questions to the controller, by name. _control/queries.py answers them."""

from typing import Any

from aliquot._client import current


def ask(name: str, /, **arguments: object) -> Any:
    """The answer reflects everything that this process has done so far."""
    client = current.client()
    client.report_exactly()
    return client.ask(name, **arguments)
