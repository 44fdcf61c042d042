"""How fast a large object moves between two nodes, beside a bare TCP stream between two processes.

    python benchmarks/transfers.py [--megabytes 256] [--rounds 7] [--readers 8]

The nodes are real agents on this machine, so the network is its loopback, and is never the limit.
"""

import argparse
import multiprocessing
import socket
import statistics
import time

import numpy as np

import aliquot
from aliquot.cluster_utils import Cluster


@aliquot.remote(resources={"holder": 1}, num_cpus=0)
def make(size: int) -> np.ndarray:
    return np.ones(size, np.uint8)


@aliquot.remote(num_cpus=1)
class Reader:
    def length(self, array: np.ndarray) -> int:
        return len(array)


def send_on_request(address: tuple[str, int], size: int) -> None:
    data = np.ones(size, np.uint8).data
    with socket.create_connection(address) as sock:
        while sock.recv(1):
            sock.sendall(data)


def time_bare_stream(sock: socket.socket, buffer: memoryview) -> float:
    began, done = time.perf_counter(), 0
    sock.sendall(b"?")
    while done < len(buffer):
        done += sock.recv_into(buffer[done:], 0, socket.MSG_WAITALL)
    return time.perf_counter() - began


def made(size: int) -> "aliquot.ObjectRef[np.ndarray]":
    ref = make.remote(size)
    aliquot.wait([ref], fetch_local=False)
    return ref


def time_get(size: int) -> float:
    ref = made(size)
    began = time.perf_counter()
    array = aliquot.get(ref)
    seconds = time.perf_counter() - began
    assert len(array) == size and array[0] == array[-1] == 1
    return seconds


def compare(size: int, rounds: int) -> None:
    """They take turns. The first round writes to memory that is new, at both kinds of receiver."""
    buffer = np.empty(size, np.uint8).data
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = listener.getsockname(), size
        sender = multiprocessing.get_context("spawn").Process(target=send_on_request, args=arguments)
        sender.start()
        with listener.accept()[0] as sock:
            pairs = [(time_bare_stream(sock, buffer), time_get(size)) for _ in range(1 + rounds)]
        sender.join()
    print(f"{size / 1e6:,.0f} MB            bare TCP      aliquot   of bare")
    for label, some in (("into new memory", pairs[:1]), ("into used memory", pairs[1:])):
        bare, ours = (size / statistics.median(times) / 1e9 for times in zip(*some, strict=True))
        print(f"{label:<17}{bare:6.2f} GB/s  {ours:6.2f} GB/s  {ours / bare:8.0%}")


def broadcast(cluster: Cluster, size: int, count: int) -> None:
    for _ in range(count):
        cluster.add_node(num_cpus=1, object_store_memory=2 * size)
    readers = [Reader.remote() for _ in range(count)]
    aliquot.get([reader.length.remote(np.ones(1)) for reader in readers])
    ref = made(size)
    began = time.perf_counter()
    assert aliquot.get([reader.length.remote(ref) for reader in readers]) == [size] * count
    seconds = time.perf_counter() - began
    print(f"To {count} nodes at once: {seconds:.2f} s, or {count * size / seconds / 1e9:.2f} GB/s in all.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--readers", type=int, default=8, help="Nodes that read one object at once, or 0.")
    options = parser.parse_args()
    size = options.megabytes * 10**6
    room = {"num_cpus": 0, "object_store_memory": 3 * size}
    with Cluster(initialize_head=True, connect=True, head_node_args=room) as cluster:
        cluster.add_node(resources={"holder": 1}, **room)
        compare(size, options.rounds)
        if options.readers:
            broadcast(cluster, size, options.readers)


if __name__ == "__main__":
    main()
