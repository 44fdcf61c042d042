"""What follows when a capped worker uses more of a GPU's memory than its budget."""

from aliquot._control.state.records import Node
from aliquot._control.state.state import State
from aliquot._control.work import actors, workers
from aliquot._wire import messages
from aliquot._wire.payloads import failure
from aliquot._wording import size


def on_gpu_overrun(state: State, node: Node, overrun: messages.GpuOverrun) -> None:
    worker = state.workers.get(overrun.worker)
    if worker is None or worker.out_of_memory:
        return
    used, budget = size(overrun.used), size(overrun.budget)
    if used == budget:
        used, budget = f"{overrun.used:,} bytes", f"{overrun.budget:,} bytes"
    where = f"GPU {node.spec.devices[overrun.device][0]} on {node.spec.host}"
    fact = f"used {used} of {where}, and its budget is {budget}"
    fix = "Ask for more with gpu_memory, or use less"
    if not overrun.fatal:
        spared = overrun.spared and f" It runs on, because {overrun.spared}."
        state.warn(worker.job, f"{worker.label} (pid {worker.pid}) {fact}. {fix}.{spared}")
        return
    reason = f"{fact}, so pid {worker.pid} was ended. {fix}; with ALIQUOT_GPU_OVERRUN=warn it would run on"
    if worker.actor is not None:
        worker.out_of_memory = actors.died(worker.actor, f"it {reason}", "OutOfMemoryError")
    else:
        worker.out_of_memory = failure("OutOfMemoryError", f"The task {reason}.")
    workers.kill(state, worker, worker.out_of_memory)
