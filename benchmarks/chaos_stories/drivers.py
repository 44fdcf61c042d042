"""Stories of other drivers, which are killed, suspended or signalled, or which leave."""

import contextlib
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aliquot
from chaos_stories.checks import HANG_SECONDS, expect, get, reuse_free_room

runtime_address = aliquot.remote(max_retries=-1)(lambda: os.environ["RAY_ADDRESS"])
on_every_cpu = aliquot.remote(num_cpus=4, max_retries=-1)(lambda: "ran")


@contextlib.contextmanager
def guest(name: str, rng: random.Random) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program of `guests`. Unless the story kills it, it gets its cue at the end, and must be right."""
    command = [sys.executable, "-m", "chaos_stories.guests", name, get(runtime_address.remote())]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [*command, str(rng.random())],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
        ) as process,
    ):
        assert process.stdin is not None

        def await_word(word: bytes) -> None:
            assert process.stdout is not None
            heard = select.select([process.stdout], [], [], HANG_SECONDS)[0] and process.stdout.readline()
            if heard != word + b"\n":
                log.seek(0)
                raise AssertionError(f"The {name} driver did not say {word!r}:\n{log.read()[-3000:]}")

        try:
            await_word(b"ready")
            yield process
            if process.returncode is None:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(b"\n")
                await_word(b"right")
                process.wait(HANG_SECONDS)
        finally:
            process.kill()


def killed_driver(rng: random.Random, folder: Path) -> int:
    with guest("busy", rng) as driver:
        time.sleep(rng.random())
        driver.kill()
        driver.wait()
    time.sleep(rng.random() * 3)
    return 1


def suspended_driver(rng: random.Random, folder: Path) -> int:
    """As after Ctrl-Z: its CPUs, its unread output and its half-written objects must hold nobody up."""
    with guest("talkative", rng) as driver:
        time.sleep(rng.random() / 10)
        driver.send_signal(signal.SIGSTOP)
        expect(get(on_every_cpu.remote()), "ran")
        checked = reuse_free_room(rng)
        time.sleep(rng.random() * 2)
        driver.send_signal(signal.SIGCONT)
    return checked + 313


def signalled_driver(rng: random.Random, folder: Path) -> int:
    with guest("signalled", rng):
        return 234


def arrays_that_outlive_their_driver(rng: random.Random, folder: Path) -> int:
    with guest(rng.choice(["departed", "orphaned"]), rng):
        return 3 + reuse_free_room(rng)
