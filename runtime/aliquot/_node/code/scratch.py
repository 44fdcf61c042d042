"""An agent's temporary folder, which holds copies of code and installed packages, and goes with the agent."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress

# Runs when the agent's end of its input closes, however the agent ends. Dying workers may still write there.
_JANITOR = 'trap "" TERM INT HUP; read _; rm -rf -- "$0" 2>&- || { sleep 1; rm -rf -- "$0"; }'


class Scratch:
    def __init__(self) -> None:
        self._root = os.path.realpath(tempfile.mkdtemp(prefix="aliquot-code-"))
        command = ["/bin/sh", "-c", _JANITOR, self._root]
        self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def new_folder(self, kind: str) -> str:
        os.makedirs(self._root, mode=0o700, exist_ok=True)  # Something may have cleaned /tmp.
        return tempfile.mkdtemp(prefix=f"{kind}-", dir=self._root)

    def close(self) -> None:
        self._janitor.communicate()


async def remove(folder: str) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def size_of(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
