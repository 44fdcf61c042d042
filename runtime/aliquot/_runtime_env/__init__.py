"""Runtime environments, as the processes that ask for them and the workers that run in them see them.

The agent's part, which makes an environment ready on a node, is in `_node/code`.
"""

from aliquot._runtime_env.activation import activate, run_hooks
from aliquot._runtime_env.caller import JobEnvironment, add_late_variables, for_call, leave_job, watch_imports
from aliquot._runtime_env.checks import NSIGHT_DEFAULT, as_shown, merge
from aliquot._runtime_env.variables import DEVICE_LISTS, DEVICE_VARIABLES, chooses_own_devices

__all__ = [
    "DEVICE_LISTS",
    "DEVICE_VARIABLES",
    "NSIGHT_DEFAULT",
    "JobEnvironment",
    "activate",
    "add_late_variables",
    "as_shown",
    "chooses_own_devices",
    "for_call",
    "leave_job",
    "merge",
    "run_hooks",
    "watch_imports",
]
