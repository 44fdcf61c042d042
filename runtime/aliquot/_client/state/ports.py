"""What the calling side's logic needs from outside. A process gives it sockets, and the simulator lists."""

from collections.abc import Callable
from typing import Any, Protocol

from aliquot._core import Channel, Lock
from aliquot._wire.messages import Message
from aliquot._wire.payloads import Payload


class Ports(Protocol):
    """None of these blocks, and every callback runs under `lock`."""

    lock: Lock
    cpus: int  # How many this process may run on.

    def send(self, message: Message) -> None:
        """Send to the agent, which passes on what is for the controller."""

    def post(self, message: Message) -> None:
        """As `send`, for what can wait a millisecond to share a write."""

    def attach(
        self, channel: Channel, on_frames: Callable[[list[Any]], None], on_end: Callable[[], None]
    ) -> bool:
        """Give `channel` the socket that came with the current message. False if it did not arrive."""

    def discard_socket(self) -> None:
        """Close the socket that came with the current message."""

    def close(self, channel: Channel) -> None: ...

    def now(self) -> float: ...

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None: ...

    @property
    def defer(self) -> Callable[[Callable[[], object]], None]:
        """Runs a chore soon. It takes no lock, so it is the one thing that a finalizer of ours calls."""

    def report_unseen(self, error: Payload) -> None:
        """Tell the user of an error that nobody looked at."""
