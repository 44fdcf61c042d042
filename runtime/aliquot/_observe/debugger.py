"""Carries a pdb session between a paused worker and a terminal, through the key-value store.

So a breakpoint opens no socket, works across nodes, and is open only to those who can join the runtime.
Every key is ephemeral: it goes when the process that put it ends.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from aliquot._observe.observer import Observer
from aliquot._wire import queries
from aliquot._wording import printable

NAMESPACE = b"aliquot.debugger"
POLL_SECONDS = 0.05


class Pause(NamedTuple):
    id: str
    place: str  # The process and the line, for people.
    turn: int  # How many commands it has read.
    text: str  # What pdb wrote since the last command, with its prompt. Empty while the command runs.


class Mailbox:
    """The keys: `pause/ID` from the worker; `terminal/ID` and `command/ID/TURN` from the terminal."""

    def __init__(self, ask: Callable[[queries.Query], Any]) -> None:
        self._ask = ask

    def show(self, pause: Pause) -> None:
        self._put(f"pause/{pause.id}", json.dumps(pause))

    def withdraw(self, id: str) -> None:
        self._delete(f"pause/{id}")

    def await_command(self, pause: Pause) -> str:
        key = f"command/{pause.id}/{pause.turn}"
        while (command := self._get(key)) is None:
            time.sleep(POLL_SECONDS)
        self.show(pause._replace(text=""))
        self._delete(key)
        return command

    def pause(self, id: str) -> Pause | None:
        stored = self._get(f"pause/{id}")
        return None if stored is None else Pause(*json.loads(stored))

    def pauses(self) -> list[Pause]:
        ids = [
            key.decode().removeprefix("pause/") for key in self._ask(queries.ListKeys(NAMESPACE, b"pause/"))
        ]
        return [pause for pause in map(self.pause, ids) if pause and pause.text]

    def send_command(self, pause: Pause, command: str) -> None:
        self._put(f"command/{pause.id}/{pause.turn}", command)

    def claim(self, id: str) -> bool:
        return not self._put(f"terminal/{id}", "", overwrite=False)

    def release(self, id: str) -> None:
        self._delete(f"terminal/{id}")

    def _put(self, key: str, value: str, overwrite: bool = True) -> bool:
        return self._ask(queries.PutKey(NAMESPACE, key.encode(), value.encode(), overwrite, ephemeral=True))

    def _get(self, key: str) -> str | None:
        value = self._ask(queries.GetKey(NAMESPACE, key.encode()))
        return None if value is None else value.decode()

    def _delete(self, key: str) -> None:
        self._ask(queries.DeleteKeys(NAMESPACE, key.encode(), False))


def choose_and_attach(observer: Observer, id: str | None = None) -> None:
    """Give this process's terminal to a paused call, until the call goes on or the input ends.

    Raises `LookupError` if there is no such call, or another terminal has it.
    """
    mailbox = Mailbox(observer.ask)
    try:
        _attach(mailbox, _choose(mailbox.pauses(), id))
    except EOFError:
        print("\nThe call stays paused. `aliquot debug` returns to it.")


def _choose(pauses: list[Pause], id: str | None) -> Pause:
    if not pauses:
        raise LookupError(
            "No task or actor is paused. Put breakpoint() in one, and wait until it gets there."
        )
    by_id = {pause.id: pause for pause in pauses}
    if id is None and len(pauses) == 1:
        return pauses[0]
    listing = "".join(f"\n  {pause.id}  {printable(pause.place)}" for pause in pauses)
    if id is None:
        id = input(f"These calls are paused:{listing}\nWhich one? ").strip()
    if id not in by_id:
        raise LookupError(f"No paused call has the id {id!r}. These are paused:{listing}")
    return by_id[id]


def _attach(mailbox: Mailbox, first: Pause) -> None:
    if not mailbox.claim(first.id):
        raise LookupError(f"Another terminal is debugging {first.id}. Leave that one first, with Ctrl-D.")
    try:
        print(f"Debugging {printable(first.place)}")
        answered = -1
        while pause := mailbox.pause(first.id):
            if pause.text and pause.turn > answered:
                output, newline, prompt = pause.text.rpartition("\n")
                print(output, end=newline)
                mailbox.send_command(pause, input(prompt))
                answered = pause.turn
            time.sleep(POLL_SECONDS)
    finally:
        mailbox.release(first.id)
