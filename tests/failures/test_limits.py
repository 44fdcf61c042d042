"""Past a limit, or out of descriptors or processes: a clear error, for that call alone."""

import contextlib
import gc
import itertools
import os
import resource
import socket
import struct
import threading

import pytest

import aliquot
from aliquot import __version__
from aliquot._client import current
from aliquot._core import MAX_AMOUNT, MAX_BUNDLES, MAX_FRAME, encode_message
from aliquot._wire import local, messages
from aliquot._wire.specs import GroupSpec, JobSpec, Needs, TaskSpec
from aliquot.exceptions import ActorDiedError, ActorUnavailableError, RayError
from aliquot.util import placement_group, remove_placement_group
from tests.failures.work import Host, call, devices, get, the_agent, wait_until_whole, within
from tests.support import Gate


@contextlib.contextmanager
def no_free_descriptor(pid, spare=0):
    gc.collect()  # Or the garbage of an earlier runtime could free a descriptor meanwhile.
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    free = (fd for fd in itertools.count() if not os.path.lexists(f"/proc/{pid}/fd/{fd}"))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (next(itertools.islice(free, spare, None)), before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


@pytest.mark.slow
def test_a_group_may_have_as_many_bundles_as_the_limit_and_no_more(start):
    start(resources={"slot": MAX_BUNDLES + 1})

    with pytest.raises(ValueError, match="100,000"):
        placement_group([{"slot": 1}] * (MAX_BUNDLES + 1))
    group = placement_group([{"slot": 1}] * MAX_BUNDLES)
    assert get(call.options(resources={"slot": 1}, **within(group, MAX_BUNDLES - 1)).remote(abs, -1)) == 1
    remove_placement_group(group)
    wait_until_whole()


def test_amounts_at_both_limits_are_granted_and_those_beyond_are_refused(start):
    start(resources={"bytes": MAX_AMOUNT})

    for amount in (0.0001, MAX_AMOUNT):
        assert get(call.options(resources={"bytes": amount}).remote(abs, -1)) == 1
    for amount in (0.00009, MAX_AMOUNT + 1):
        with pytest.raises(ValueError, match="bytes"):
            call.options(resources={"bytes": amount}).remote(abs, -1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [bytes, str])
def test_a_value_larger_than_a_frame_travels_through_the_store(start, kind):
    start(object_store_memory=4 * MAX_FRAME)
    value = b"x" * (MAX_FRAME + 1) if kind is bytes else "x" * (MAX_FRAME + 1)

    assert len(get(call.remote(lambda same: same, value))) == MAX_FRAME + 1


@pytest.mark.slow
@pytest.mark.slow
def test_small_values_that_together_pass_a_frame_fail_their_own_call(start, tmp_path):
    start()
    count, gate, actor = MAX_FRAME // 90_000, Gate(tmp_path / "gate"), Host.remote()
    ready, unready = aliquot.put(bytes(90_000)), call.remote(lambda: gate.wait() or bytes(90_000))
    later = [remote.remote(print, *[unready] * count) for remote in (call, actor.call)]
    later.append(call.options(num_returns=count).remote(lambda: [bytes(90_000)] * count)[0])
    gate.open()

    with pytest.raises(ValueError, match="over the limit"):
        call.remote(print, *[ready] * count)
    for ref in later:
        with pytest.raises(ValueError, match="over the limit"):
            get(ref)
    with pytest.raises(ActorDiedError, match="over the limit"):
        get(Host.remote(None, *[ready] * count).call.remote(print))
    assert get([call.remote(abs, -1), actor.call.remote(abs, -1)]) == [1, 1]


def test_a_driver_without_descriptors_fails_only_the_calls_that_need_a_new_one(start):
    start()
    known = Host.remote()
    get(known.call.remote(devices))

    with no_free_descriptor(os.getpid()):
        new = Host.remote()
        for remote in (new.call, call):
            with pytest.raises(RayError, match="ulimit -n"):
                get(remote.remote(devices))
        assert get(known.call.remote(abs, -1)) == 1

    assert get([new.call.remote(abs, -1), call.remote(abs, -2)]) == [1, 2]


def test_a_worker_without_descriptors_fails_only_the_calls_of_a_new_caller(start):
    start()
    actor, stranger = Host.remote(), Host.remote()
    pid = get(actor.call.remote(os.getpid))

    def call_it():
        return aliquot.get(actor.call.remote(abs, -1), timeout=10)

    with no_free_descriptor(pid):
        with pytest.raises(RayError, match="ulimit -n"):
            get(stranger.call.remote(call_it))
        assert get(actor.call.remote(os.getpid)) == pid

    assert get(stranger.call.remote(call_it)) == 1


def test_an_agent_without_descriptors_fails_only_what_needs_a_new_worker(start):
    start(num_gpus=1)
    known = Host.remote()
    get(known.call.remote(devices))

    for spare in range(0, 40, 5):
        with no_free_descriptor(the_agent().pid, spare):
            for ref in (call.options(num_gpus=1).remote(abs, -1), Host.remote().call.remote(abs, -1)):
                try:
                    assert get(ref) == 1
                except RayError as error:
                    assert "ulimit -n" in str(error)
            assert get(known.call.remote(len, bytes(1_000_000))) == 1_000_000

    assert get(call.options(num_gpus=1).remote(devices)) == "0"
    wait_until_whole()


@pytest.mark.parametrize("spare", range(56, 60))  # A worker takes four, so these leave each remainder.
def test_a_burst_of_actors_leaves_the_agent_descriptors_to_reach_those_that_start(start, spare):
    start()
    reached = 0
    with no_free_descriptor(the_agent().pid, spare):
        actors = [Host.remote() for _ in range(20)]
        for actor in actors:
            try:
                reached += get(actor.call.remote(abs, -1))
            except ActorDiedError as error:
                assert "ulimit -n" in str(error)
    assert 0 < reached < len(actors)


FORK_REFUSER = """
import errno, os
def fork(real=os.fork):
    if os.path.exists({flag!r}):
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    return real()
os.fork = fork
"""


def test_when_no_process_can_be_made_only_what_needs_a_new_worker_fails(start, tmp_path, monkeypatch):
    """Root is exempt from `ulimit -u`, so a preloaded module makes fork fail as the kernel would."""
    flag = tmp_path / "full"
    (tmp_path / "fork_refuser.py").write_text(FORK_REFUSER.format(flag=str(flag)))
    monkeypatch.syspath_prepend(tmp_path)
    start(num_gpus=1, preload=["fork_refuser"])
    known = Host.remote()
    get(known.call.remote(devices))

    flag.touch()
    with pytest.raises(RayError, match="ulimit -u"):
        for _ in range(20):  # Spare processes were forked ahead.
            get(call.options(num_gpus=1).remote(devices))
    assert get(known.call.remote(abs, -1)) == 1

    flag.unlink()
    assert get(call.options(num_gpus=1).remote(devices)) == "0"


def test_an_actor_that_cannot_start_a_thread_fails_only_the_call_that_needs_one(runtime, tmp_path):
    def refuse_threads():
        def refuse(thread):
            raise RuntimeError("can't start new thread")

        threading.Thread.start = refuse
        began.open()
        done.wait()

    actor, began, done = Host.options(max_concurrency=4).remote(), Gate(tmp_path / "a"), Gate(tmp_path / "b")
    first = actor.call.remote(refuse_threads)
    began.wait()

    with pytest.raises(RayError, match=r"can't start new thread.*ulimit -u"):
        get(actor.call.remote(devices))
    done.open()
    assert get(first) is None


def frame(body):
    body = body if isinstance(body, bytes) else encode_message(body)
    return struct.pack("<I", len(body)) + body


def framed(*sequence):
    return b"".join(frame(messages.to_frame(message)) for message in sequence)


JOIN = messages.Join(JobSpec("", "", {}, (), "/", (), encode_message({}), False, ""), __version__)
ONE_CPU = (("CPU", 10_000),)
MALFORMED = {
    "a length over the limit": struct.pack("<I", MAX_FRAME + 1),
    "no msgpack": frame(b"\xc1"),
    "no message": frame({"a": 1}),
    "an unknown kind": frame((9999, ())),
    "too few fields": frame((messages.to_frame(messages.Want(1, 1, 1, ""))[0], (1,))),
    "a field of the wrong type": framed(messages.Share(5, True, (0, b"", 7))),
    "an agent's message": framed(messages.NodeLost("forged")),
    "a worker's message": framed(messages.Started(1)),
    "a second Join": framed(JOIN),
    "an unknown strategy": framed(messages.CreateGroup(0, GroupSpec(5, (ONE_CPU,), "HEAP", (), "", False))),
    "a bundle without a group": framed(
        messages.OpenLane(5, TaskSpec(Needs(ONE_CPU, bundles=(3,)), b"", 0, True)), messages.Want(5, 1, 0, "")
    ),
}


@pytest.mark.parametrize("data", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_frame_closes_its_own_connection_and_no_other(runtime, data):
    actor = Host.remote()
    pid = get(actor.call.remote(os.getpid))

    with local.connect(current.client().address) as sock:
        sock.settimeout(20)
        sock.sendall(framed(JOIN) + data)
        with contextlib.suppress(ConnectionResetError):
            while sock.recv(65536):
                pass

    assert get([actor.call.remote(os.getpid), call.options(num_cpus=4).remote(abs, -1)]) == [pid, 1]


def test_a_malformed_frame_from_a_caller_costs_the_actor_nothing_but_that_connection(runtime):
    actor = Host.remote()
    pid = get(actor.call.remote(os.getpid))
    link = current.client().routes.actor_lanes[int(actor._actor_id.hex(), 16)]._link

    with socket.fromfd(link.channel.fd, socket.AF_UNIX, socket.SOCK_STREAM) as sock:
        sock.sendall(frame(b"\xc1"))

    with contextlib.suppress(ActorUnavailableError):
        aliquot.get(actor.call.remote(os.getpid), timeout=10)
    assert get(actor.call.remote(os.getpid)) == pid
