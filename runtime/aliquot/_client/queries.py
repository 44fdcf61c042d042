"""Questions to the controller from the program's own code."""

from typing import Any

from aliquot._client import current
from aliquot._wire.queries import Query


def ask(query: Query) -> Any:
    """The answer reflects everything that this process has done so far."""
    client = current.client()
    client.report_exactly()
    return client.ask(query)
