import asyncio
import ipaddress
import os
import threading

import numpy as np
import pytest


def test_actor_calls_keep_their_order_and_only_top_level_references_are_resolved(ray):
    @ray.remote
    class Log(list):
        def add(self, item):
            self.append(item)
            return list(self)

    log, one = Log.remote(), ray.put(1)
    refs = [log.add.remote(item) for item in (one, 2, [one])]

    assert ray.wait(refs, num_returns=3, timeout=60) == (refs, [])
    assert ray.get(refs[-1]) == [1, 2, [one]]


def test_put_makes_one_copy_and_one_call_gives_many_references(ray):
    array = ray.put(np.arange(1_000_000))
    head, tail = ray.remote(lambda a: (a[0], a[-1])).options(num_returns=2).remote(array)

    assert ray.get([head, tail]) == [0, 999_999]
    assert not ray.get(array).flags.owndata


def test_workers_are_initialised_and_a_second_init_can_be_ignored(ray):
    ray.init(ignore_reinit_error=True)

    assert ray.get(ray.remote(lambda: ray.is_initialized()).remote())


def test_the_shares_in_use_add_up_on_one_gpu(ray, probe):
    shares = [0.4, 0.2, 0.01, 1 / 3]

    assert [probe(num_cpus=0, num_gpus=share, resources=None)(ray.get_gpu_ids) for share in shares] == [
        ["4"]
    ] * 4


def test_an_option_set_to_none_gets_its_default_back(ray):
    needs_licence = ray.remote(resources={"licence": 1})(lambda: "ran")

    assert ray.get(needs_licence.options(resources=None).remote()) == "ran"


def test_actors_meet_by_name_and_kill_frees_the_name(ray):
    named = ray.remote(type("Empty", (), {})).options(
        name="meet", namespace="rl", lifetime="detached", get_if_exists=True
    )
    actor = named.remote()

    assert named.remote() == ray.get_actor("meet", namespace="rl") == actor
    assert {"name": "meet", "namespace": "rl"} in ray.util.list_named_actors(all_namespaces=True)
    ray.kill(actor)
    with pytest.raises(ValueError, match="meet"):
        ray.get_actor("meet", namespace="rl")


async def test_an_async_actor_has_a_thousand_calls_in_flight(ray):
    @ray.remote
    class Crowd:
        def __init__(self):
            self.count, self.full = 0, asyncio.Event()

        async def join(self):
            self.count += 1
            if self.count == 1000:
                self.full.set()
            await self.full.wait()
            return self.count

    crowd = Crowd.remote()
    refs = [crowd.join.remote() for _ in range(1000)]

    assert await refs[0] == await asyncio.wrap_future(refs[-1].future()) == 1000


def test_a_stream_delivers_items_as_they_are_yielded_and_can_be_cancelled(ray):
    @ray.remote
    class Engine:
        async def generate(self):
            yield "first"
            await asyncio.Event().wait()

    engine = Engine.remote()
    stream = engine.generate.options(num_returns="streaming").remote()

    assert isinstance(stream, ray.ObjectRefGenerator)
    assert ray.get(next(stream)) == "first"
    ray.cancel(stream)
    with pytest.raises(ray.exceptions.TaskCancelledError):
        ray.get(next(stream))


def test_an_actor_comes_back_behind_its_handle_until_it_is_killed_for_good(ray):
    @ray.remote(max_restarts=-1, max_task_retries=-1)
    class Router:
        def pid(self, unless=None):
            if os.getpid() == unless:
                threading.Event().wait()
            return os.getpid()

    router = Router.remote()
    first = ray.get(router.pid.remote())
    retried = router.pid.remote(unless=first)
    ray.kill(router, no_restart=False)

    assert ray.get(retried) != first
    ray.kill(router, no_restart=True)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(router.pid.remote(unless=ray.get(retried)))


def test_cancel_with_force_ends_a_running_task(ray):
    started = ray.util.queue.Queue()
    ref = ray.remote(lambda: [started.put(1), threading.Event().wait()]).remote()
    started.get()

    ray.cancel(ref, force=True)

    with pytest.raises((ray.exceptions.TaskCancelledError, ray.exceptions.WorkerCrashedError)):
        ray.get(ref)


def test_a_group_describes_itself_and_its_readiness_is_a_reference(ray, group):
    ready = group.ready()

    assert ray.wait([ready]) == ([ready], [])
    assert (group.bundle_count, group.bundle_specs) == (2, [{"CPU": 1, "GPU": 1}] * 2)
    assert ray.util.get_placement_group("ranks").id == group.id


def test_an_engine_finds_its_parents_group_and_places_its_workers_there(ray, probe, group):
    def engine():
        mine = ray.util.get_current_placement_group()
        gpus = ray.remote(num_gpus=1)(lambda: ray.get_gpu_ids())
        return mine.id, ray.get(gpus.options(placement_group=mine, placement_group_bundle_index=1).remote())

    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
        placement_group=group, placement_group_bundle_index=0, placement_group_capture_child_tasks=True
    )

    assert probe(scheduling_strategy=strategy)(engine) == (group.id, ["5"])


def test_the_group_table_has_integer_bundle_keys(ray, group):
    ray.get(group.ready())
    table, node = ray.util.placement_group_table(group), ray.nodes()[0]["NodeID"]

    assert table["state"] == "CREATED"
    assert table["bundles"] == dict.fromkeys([0, 1], {"CPU": 1, "GPU": 1})  # noqa: RUF024
    assert table["bundles_to_node_id"] == {0: node, 1: node}


def test_node_affinity_puts_a_server_on_the_named_node(ray, probe):
    node = ray.get_runtime_context().get_node_id()
    beside = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id=node, soft=False)

    assert probe(scheduling_strategy=beside)(lambda: ray.get_runtime_context().get_node_id()) == node


def test_nodes_and_resources_size_the_job(ray):
    (node,) = ray.nodes()

    assert node["Alive"]
    assert node["NodeManagerAddress"] == ray.util.get_node_ip_address()
    assert ipaddress.ip_address(node["NodeManagerAddress"])
    assert node["Resources"]["GPU"] == ray.cluster_resources()["GPU"] == ray.cluster_resources()["CPU"] == 4
    assert 0 < ray.available_resources()["GPU"] <= 4


def test_a_sliver_of_a_nodes_own_resources_pins_a_bundle(ray):
    pins = {f"node:{ray.util.get_node_ip_address()}": 0.001, "node:__internal_head__": 0.001}
    pinned = ray.util.placement_group([{"CPU": 1, **pins, "accelerator_type:H100": 0.0001}])

    assert pinned.wait(60)
    assert ray.get(ray.remote(accelerator_type="H100")(lambda: "ran").remote()) == "ran"
    ray.util.remove_placement_group(pinned)


def test_gpu_ids_are_the_machines(ray, probe):
    ids = probe(num_gpus=4)(
        lambda: (ray.get_gpu_ids(), ray.get_runtime_context().get_accelerator_ids()["GPU"])
    )

    assert ids == (["4", "5", "6", "7"],) * 2


def test_the_runtime_context_tells_an_actor_from_the_driver(ray, probe):
    def describe():
        context = ray.get_runtime_context()
        return (
            context.get_job_id(),
            context.gcs_address,
            context.runtime_env["env_vars"],
            context.get_actor_id(),
        )

    *inside, actor_id = probe()(describe)

    assert (*inside, None) == describe()
    assert int(actor_id, 16)


def test_an_actors_variables_are_merged_with_the_jobs(probe):
    run = probe(runtime_env={"env_vars": {"OF_BOTH": "actor"}, "working_dir": None})

    assert run(lambda: (os.environ["OF_JOB"], os.environ["OF_BOTH"])) == ("job", "actor")


def test_a_task_error_is_also_its_causes_class(ray):
    with pytest.raises(ray.exceptions.RayTaskError) as failure:
        ray.get(ray.remote(lambda: {}["key"]).remote())

    assert isinstance(failure.value, KeyError)
    assert isinstance(failure.value.cause, KeyError)


@pytest.mark.parametrize(
    "name",
    [
        "RayActorError",
        "GetTimeoutError",
        "ActorUnavailableError",
        "ActorUnschedulableError",
        "TaskUnschedulableError",
        "WorkerCrashedError",
        "NodeDiedError",
        "LocalRayletDiedError",
        "OwnerDiedError",
        "ObjectLostError",
        "ObjectFetchTimedOutError",
        "ObjectStoreFullError",
        "OutOfMemoryError",
        "RaySystemError",
        "RpcError",
    ],
)
def test_failures_of_the_machine_can_be_told_from_bad_data(alias, name):
    error = getattr(alias.exceptions, name)

    assert issubclass(error, alias.exceptions.RayError)
    assert not issubclass(error, alias.exceptions.RayTaskError)


def test_the_types_serve_in_annotations_and_checks(ray):
    import cloudpickle

    decorated = ray.remote(type("BuiltAtRunTime", (), {}))

    assert isinstance(decorated, ray.actor.ActorClass)
    assert isinstance(decorated.remote(), ray.actor.ActorHandle)
    assert ray.types.ObjectRef is ray.ObjectID is type(ray.put(1))
    assert ray.ObjectRef[int] | ray.actor.ActorHandle[int]
    assert ray.runtime_env.RuntimeEnv(env_vars={"A": "1"}).env_vars() == {"A": "1"}
    assert ray.cloudpickle.register_pickle_by_value is cloudpickle.register_pickle_by_value


def test_a_queue_and_a_pool_connect_rollouts_to_a_trainer(ray):
    from ray.util import ActorPool, collective
    from ray.util.queue import Queue

    rollouts = Queue(maxsize=4)
    sampler = ray.remote(type("Sampler", (), {"sample": lambda self, seed: rollouts.put(seed)}))

    list(ActorPool([sampler.remote()]).map_unordered(lambda actor, seed: actor.sample.remote(seed), range(4)))

    assert rollouts.get_nowait_batch(4) == [0, 1, 2, 3]
    assert not collective.is_group_initialized("weights")


def test_nixl_is_refused_by_name(ray):
    with pytest.raises(ValueError, match="tensor_transport"):
        ray.method(tensor_transport="nixl")(lambda self: None)
    with pytest.raises((TypeError, ValueError), match="_tensor_transport"):
        ray.put(1, _tensor_transport="nixl")
