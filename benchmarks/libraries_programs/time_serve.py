"""Calls on a deployment's handle, one after another."""

import functools
import time

import ray
from ray import serve
from twice import CORES, time_twice

CALLS = 1000


@serve.deployment(logging_config={"enable_access_log": False})
class Echo:
    async def __call__(self, number):
        return number


@functools.cache
def handle():
    return serve.run(Echo.bind())


def calls() -> float:
    for number in range(CALLS):
        assert handle().remote(number).result() == number
    return time.time()


ray.init(num_cpus=CORES, include_dashboard=False)
time_twice(calls)
