"""What the runtime writes to the program's stdout and stderr."""

import sys
from contextlib import suppress

from aliquot._store import errors
from aliquot._store.serialization import loads
from aliquot._wire import messages
from aliquot._wire.payloads import PICKLED, Payload


def print_output(message: messages.Output) -> None:
    stream = sys.stdout if message.stream == 1 else sys.stderr
    prefix = f"({message.label}) " if message.label else ""
    text = "".join(f"{prefix}{line}\n" for line in message.lines)
    with suppress(OSError, ValueError, AttributeError):  # The program may have closed the stream.
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()


def print_unseen(payload: Payload) -> None:
    inner = payload[1]
    if inner[0] == PICKLED and not inner[2]:  # Anything else needs the agent, and this thread cannot wait.
        error = errors.restore(loads(inner[1]))
        print(f"Unhandled error (RAY_IGNORE_UNHANDLED_ERRORS=1 hides these): {error}", file=sys.stderr)
