"""What both sides of a fork know about modules that are imported before it."""

from collections.abc import Iterable

AUTOMATIC = ("numpy", "torch")  # Slow to import, and a worker can redo what they do as they load.

_OF_NATIVE_LIBRARIES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "DNNL_", "ONEDNN_", "NPY_", "TMPDIR"),
    *("PYTORCH_", "ATEN_", "C10_", "GLOG_", "THP_", "TRITON_", "CUDA_", "CUBLAS", "CUDNN_", "HIP_", "HSA_"),
)


def read_at_import(variable: str, modules: Iterable[str]) -> bool:
    """Whether one of these modules may read a variable as it loads. Most name theirs after themselves."""
    own = tuple(part.upper() for module in modules for part in module.split("."))
    return variable.startswith(own + _OF_NATIVE_LIBRARIES)
