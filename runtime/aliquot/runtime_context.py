"""Where the calling code runs, and what it was granted."""

from aliquot._api.context import RuntimeContext, get_gpu_ids, get_resource_ids, get_runtime_context
from aliquot._api.public import publish

__all__ = ["RuntimeContext", "get_gpu_ids", "get_resource_ids", "get_runtime_context"]

publish(__name__, RuntimeContext)
