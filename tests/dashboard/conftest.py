from tests.observe.conftest import address, job

__all__ = ["address", "job"]
