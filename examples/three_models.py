"""Serves three models of different sizes on two GPUs of different sizes. Each model asks in bytes.

On a machine without GPUs the two are logical, so this runs there as it is. On a machine with GPUs, call
`init()` with no arguments, and choose sizes that fit its cards.
"""

import aliquot

GIB = 2**30
# Largest first, since each actor is placed as it comes. A placement group finds a fit in any order.
MODELS = {"chat-32b": "66GiB", "code-7b": "18GiB", "embed-4b": "10GiB"}


@aliquot.remote
class Server:
    def __init__(self, name: str) -> None:
        self.name = name  # A real server loads its weights here, and fits its cache into the budget.

    def describe(self) -> str:
        context = aliquot.get_runtime_context()
        (gpu,) = aliquot.get_gpu_ids()
        share, budget = context.get_assigned_resources()["GPU"], context.get_gpu_memory_budget() or 0
        return f"{self.name} has {budget / GIB:g} GiB, which is {share:g} of GPU {gpu}"

    def answer(self, prompt: str) -> str:
        return f"{self.name} answers {prompt!r}"


aliquot.init(num_cpus=4, num_gpus=2, gpu_memory=["24GiB", "80GiB"])
servers = {name: Server.options(gpu_memory=size).remote(name) for name, size in MODELS.items()}
print(*aliquot.get([server.describe.remote() for server in servers.values()]), sep="\n")

requests = [("chat-32b", "Hello"), ("embed-4b", "a sentence"), ("code-7b", "def main():")]
print(*aliquot.get([servers[model].answer.remote(prompt) for model, prompt in requests]), sep="\n")

one_too_many = Server.options(gpu_memory="8GiB").remote("rerank-3b")
print(aliquot.explain(one_too_many))
