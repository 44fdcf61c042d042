"""Other drivers of the same runtime: `python -m chaos_stories.guests NAME ADDRESS SEED`.

Each prints "ready" when it is set up, waits for a line where it needs a cue, and prints "right" at its end.
"""

import os
import random
import signal
import sys
import time

import aliquot
from chaos_stories.checks import check_all, count_to, expect, fork_checker, get, numbers_remotely, receive


class Interruption(BaseException):
    pass


def say(word: str) -> None:
    print(word, flush=True)


def busy(rng: random.Random) -> None:
    holder = aliquot.remote(type("Holder", (), {})).options(num_gpus=0.5, max_restarts=-1).remote()
    nap = aliquot.remote(lambda: time.sleep(0.01))
    _kept = holder, receive(rng, 250_000), [nap.remote() for _ in range(500)]
    say("ready")
    input()


def talkative(rng: random.Random) -> None:
    @aliquot.remote(max_retries=-1)
    def shout(number: int) -> int:
        print("a" * 5000, file=sys.stderr)
        return number

    held, calls = [receive(rng) for _ in range(4)], [shout.remote(number) for number in range(300)]
    say("ready")
    held += [receive(rng) for _ in range(8)]
    expect(get(calls), list(range(300)))
    check_all(held)


def departed(rng: random.Random) -> None:
    held = [receive(rng) for _ in range(8)]
    aliquot.shutdown()
    del held[:5]
    say("ready")
    input()
    check_all(held)


def orphaned(rng: random.Random) -> None:
    held, parent = [receive(rng) for _ in range(8)], os.getpid()
    if os.fork():
        os.kill(parent, signal.SIGKILL)
    while os.getppid() == parent:
        time.sleep(0.01)
    say("ready")
    input()
    check_all(held)


def signalled(rng: random.Random) -> None:
    """A timer's handler gets, forks or raises, wherever it finds the main thread."""
    held, may_raise, dice = [receive(rng) for _ in range(4)], False, random.Random(rng.random())

    def on_timer(number: int, frame: object) -> None:
        nonlocal may_raise
        roll = dice.random()
        if roll < 0.3:
            receive(dice).check()
        elif roll < 0.35:
            fork_checker(held)()
        signal.setitimer(signal.ITIMER_REAL, dice.uniform(0.001, 0.02))
        if roll > 0.5 and may_raise:
            may_raise = False
            raise Interruption

    say("ready")
    signal.signal(signal.SIGALRM, on_timer)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    calls = [numbers_remotely.remote(number, 20_000) for number in range(30)]
    for _ in range(30):
        try:
            may_raise = True
            get(calls)
            held[rng.randrange(4)] = receive(rng)
            may_raise = False
        except Interruption:
            pass
    expect([get(item) for item in count_to.remote(200)], list(range(200)))
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    expect([(array[0], array[-1]) for array in get(calls)], [(n, n + 19_999) for n in range(30)])
    check_all(held)


if __name__ == "__main__":
    name, address, seed = sys.argv[1:]
    aliquot.init(address=address)
    globals()[name](random.Random(seed))
    say("right")
