"""The environment variables of a runtime environment."""

from collections.abc import Mapping

DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
DEVICE_VARIABLES = (*DEVICE_LISTS, "GPU_DEVICE_ORDINAL")
WORKING_DIR_VARIABLE = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"  # Stands for a node's copy of working_dir.


def expand(env_vars: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """Put the inherited value in place of each `$NAME` and `${NAME}`."""
    if not env_vars:
        return {}
    import re

    def value_of(mention: re.Match[str]) -> str:
        name = mention[1] or mention[2]
        # As on Ray, only what is plainly meant as a variable vanishes when it is unset.
        unset = "" if mention[1] and name.isupper() else mention[0]
        return expanded.get(name, inherited.get(name, unset))

    expanded: dict[str, str] = {}
    for name, value in env_vars.items():
        expanded[name] = re.sub(r"\$\{(\w+)\}|\$(\w+)", value_of, value)
    return expanded


def with_working_dir(text: str, environ: Mapping[str, str]) -> str:
    """Expand that one variable. In a requirement, the installer expands the others itself."""
    mention = f"${{{WORKING_DIR_VARIABLE}}}"
    return text.replace(mention, environ.get(WORKING_DIR_VARIABLE, mention))


def chooses_own_devices(settings: Mapping[str, str]) -> bool:
    """Whether these variables ask that a worker's device list be left as it is."""
    flags = (settings.get(f"RAY_EXPERIMENTAL_NOSET_{name}", "") for name in DEVICE_LISTS)
    return any(flag.lower() not in ("", "0", "false") for flag in flags)
