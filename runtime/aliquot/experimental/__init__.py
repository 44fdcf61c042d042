"""What Ray keeps under `ray.experimental` and programs rely on."""

from aliquot._api.tensors.kept import wait_tensor_freed
from aliquot.experimental import tqdm_ray
from aliquot.experimental.locations import get_local_object_locations, get_object_locations

__all__ = ["get_local_object_locations", "get_object_locations", "tqdm_ray", "wait_tensor_freed"]
