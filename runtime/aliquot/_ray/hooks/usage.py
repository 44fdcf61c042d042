"""Ray's usage reports. aliquot sends none, so what the libraries record for them is dropped."""


def usage_stats_enabled() -> bool:
    return False


def record_library_usage(library_usage: str) -> None:
    pass


def record_extra_usage_tag(key: int, value: str, gcs_client: object = None) -> None:
    pass
