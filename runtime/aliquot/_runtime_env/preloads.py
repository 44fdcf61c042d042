"""What both sides of a fork know about modules that are imported before it."""

from collections.abc import Callable, Iterable

from aliquot._runtime_env.variables import DEVICE_VARIABLES

AUTOMATIC = ("numpy", "torch")  # Slow to import, and a worker can redo what they do as they load.
# Tells a fork server which of those it preloads without having been asked to.
UNASKED_VARIABLE = "ALIQUOT_PRELOADED_UNASKED"

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# A preloaded library follows these in each worker.
READ_AFTER_THE_FORK = (*THREAD_VARIABLES, *DEVICE_VARIABLES)
thread_count_setters: list[Callable[[], None]] = []  # Each makes preloaded libraries read their count again.

# PyTorch brings NumPy and tqdm with it.
_OF_USUAL_LIBRARIES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "DNNL_", "ONEDNN_", "NPY_", "TMPDIR"),
    *("PYTORCH_", "ATEN_", "C10_", "GLOG_", "THP_", "TRITON_", "CUDA_", "CUBLAS", "CUDNN_", "HIP_", "HSA_"),
    *("NUMPY_", "NVPL_", "TQDM_", "KINETO_", "FX_", "ROCBLAS_", "MIOPEN_", "AMD_", "GPU_MAX_"),
)


def read_at_import(variable: str, modules: Iterable[str]) -> bool:
    """Whether one of these modules may read a variable as it loads. Most name theirs after themselves."""
    own = tuple(part.upper() for module in modules for part in module.split("."))
    return variable.startswith(own + _OF_USUAL_LIBRARIES)
