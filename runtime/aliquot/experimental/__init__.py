"""What Ray keeps under `ray.experimental` and programs rely on."""

from aliquot.experimental import tqdm_ray

__all__ = ["tqdm_ray"]
