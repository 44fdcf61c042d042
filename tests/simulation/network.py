"""Connections that keep their own order, and are served in any order among themselves."""

from collections import deque


class Wire:
    __slots__ = ("network", "queue", "receiver")

    def __init__(self, network, receiver):
        self.network, self.receiver, self.queue = network, receiver, deque()

    def send(self, *item):
        if not self.queue:
            self.network.busy.append(self)
        self.queue.append(item)

    def drain(self):
        """Deliver everything now, as an agent reads what a dead process had sent."""
        items = list(self.queue)
        self.cut()
        for item in items:
            self.receiver(*item)

    def cut(self):
        if self.queue:
            self.queue.clear()
            self.network.busy.remove(self)


class Network:
    def __init__(self, rng):
        self.random = rng.random
        self.busy = []

    def deliver_one(self):
        busy = self.busy
        position = int(self.random() * len(busy))
        wire = busy[position]
        item = wire.queue.popleft()
        if not wire.queue:
            busy[position] = busy[-1]
            busy.pop()
        wire.receiver(*item)
