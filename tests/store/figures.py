from aliquot._client import current
from aliquot._wire import queries


def stored():
    """The figures of this node's store."""
    client = current.client()
    return client.ask(queries.Inquire(client.identity.node, queries.NodeLoad()))["store"]
