import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading

import grpc
import psutil
import ray
import requests
from common import NODES, STORE_BYTES, cluster, here, story, story_of_two_nodes, tell_stories, until
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from ray import serve
from ray.util import state

FAST = {"graceful_shutdown_wait_loop_s": 0.05, "health_check_period_s": 0.2}
api = FastAPI()
http = requests.Session()
http.trust_env = False


def place():
    return os.getpid(), here(), os.environ["CUDA_VISIBLE_DEVICES"]


@serve.deployment(
    num_replicas=2,
    max_replicas_per_node=2 // NODES,
    max_ongoing_requests=8,
    ray_actor_options={"num_cpus": 0, "num_gpus": 0.25},
    **FAST,
)
class Doubler:
    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.05)
    async def double(self, numbers):
        return [{"twice": 2 * number, "batch": len(numbers)} for number in numbers]

    def twice_of(self, answer):
        return answer["twice"]

    def place(self):
        return place()


@serve.deployment(ray_actor_options={"num_cpus": 0}, **FAST)
@serve.ingress(api)
class Door:
    def __init__(self, doubler):
        self.doubler = doubler

    @api.get("/double/{number}")
    async def double(self, number: int):
        return await self.doubler.twice_of.remote(self.doubler.double.remote(number))

    @api.get("/count")
    def count(self):
        return StreamingResponse(str(number) for number in range(5))


def places():
    doubler = serve.get_deployment_handle("Doubler", "default")
    return {doubler.place.remote().result() for _ in range(30)}


@story
def composed_deployments_answer_over_http():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"port": port})
    serve.run(Door.bind(Doubler.bind()), logging_config={"enable_access_log": False})
    assert http.get(f"http://127.0.0.1:{port}/double/21").json() == 42
    assert http.get(f"http://127.0.0.1:{port}/double/many").status_code == 422
    assert http.get(f"http://127.0.0.1:{port}/count").text == "01234"


@story
def calls_on_a_handle_are_batched():
    doubler = serve.get_deployment_handle("Doubler", "default")
    answers = [response.result() for response in [doubler.double.remote(number) for number in range(40)]]
    assert [answer["twice"] for answer in answers] == list(range(0, 80, 2))
    assert max(answer["batch"] for answer in answers) > 1


@story
def replicas_share_a_gpu_and_are_listed_by_name():
    listed = state.list_actors(filters=[("class_name", "=", "ServeReplica:default:Doubler")])
    # Not through a handle: after a burst, its router may avoid one replica for as long as it caches loads.
    replicas = [ray.get_actor(actor.name, namespace="serve") for actor in listed]
    found = ray.get([each.__ray_call__.remote(lambda _: place()) for each in replicas])
    assert (len(set(found)), len({(node, device) for _, node, device in found})) == (2, NODES)
    assert [actor.required_resources["GPU"] for actor in listed] == [0.25, 0.25]


def command(*words):
    address = ray.get_runtime_context().gcs_address
    return subprocess.check_output([sys.executable, "-m", "aliquot", *words, "--address", address], text=True)


@story
def status_names_the_replicas_that_hold_a_gpu():
    assert command("status").count("default#Doubler#") == 2


@story
def a_replicas_own_port_serves_only_the_runtime():
    doubler = serve.get_deployment_handle("Doubler", "default").options(_by_reference=False)
    pid, _, _ = doubler.place.remote().result()  # That went by gRPC.
    [port] = {each.laddr.port for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"}
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/ray.serve.ASGIService/HandleRequest").future(b"", timeout=60)
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED


@story
def a_deployments_arguments_and_errors_arrive_whole():
    class Unpicklable:
        def __init__(self):
            self.lock = threading.Lock()

    @serve.deployment(ray_actor_options={"num_cpus": 0}, **FAST)
    class Holder:
        def __init__(self, refs, other):
            self.refs, self.other = refs, other

        async def __call__(self):
            raise KeyError(len(await self.refs[0]), self.other.lock.locked())

    ray.util.register_serializer(Unpicklable, serializer=lambda _: None, deserializer=lambda _: Unpicklable())
    application = Holder.bind([ray.put(bytes(1_000_000))], Unpicklable())
    try:
        serve.run(application, name="holder", route_prefix=None).remote().result()
    except KeyError as error:
        assert error.cause.args == (1_000_000, False) and "raise KeyError(len" in str(error), error
    else:
        raise AssertionError("The call did not fail.")


@story
def a_killed_replica_is_replaced():
    def living():
        filters = [("class_name", "=", "ServeReplica:default:Doubler"), ("state", "=", "ALIVE")]
        return {actor.pid for actor in state.list_actors(filters=filters)}

    before = living()
    os.kill(min(before), signal.SIGKILL)
    [new] = until(lambda: living() - before)
    until(lambda: {pid for pid, _, _ in places()} == {max(before), new})


@story
def replicas_follow_the_load():
    pace = {
        "metrics_interval_s": 0.1,
        "look_back_period_s": 0.3,
        "upscale_delay_s": 0,
        "downscale_delay_s": 0.3,
    }

    @serve.deployment(
        autoscaling_config={"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 1, **pace},
        **FAST,
    )
    async def hang():
        await asyncio.Event().wait()

    def replicas():
        return serve.status().applications["load"].deployments["hang"].replica_states

    handle = serve.run(hang.bind(), name="load", route_prefix=None)
    waiting = [handle.remote() for _ in range(4)]
    until(lambda: replicas() == {"RUNNING": 2})
    for response in waiting:
        response.cancel()
    until(lambda: replicas() == {"RUNNING": 1})


@story_of_two_nodes
def a_replica_leaves_a_node_that_is_drained():
    @serve.deployment(ray_actor_options={"num_cpus": 0, "resources": {"away": 1}}, **FAST)
    def where():
        return here()

    offer = {"num_cpus": 0, "resources": {"away": 1}, "object_store_memory": STORE_BYTES}
    old = cluster.add_node(**offer)
    handle = serve.run(where.bind(), name="away", route_prefix=None)
    new = cluster.add_node(**offer)
    # Without a word from the runtime, Serve would leave the replica there until the deadline.
    command("drain", old.node_id, "--deadline", "600", "--no-wait")
    until(lambda: handle.remote().result() == new.node_id)
    until(lambda: not old.remaining_processes_alive())


@story
def shutdown_ends_every_actor():
    serve.shutdown()
    until(lambda: not state.list_actors(filters=[("state", "=", "ALIVE")]))


tell_stories(cpus=2, gpus=2)
