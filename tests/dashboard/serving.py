"""`aliquot dashboard` as a process, and requests to it."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager


@contextmanager
def dashboard(*flags, env=None):
    """Yields the process, and the link that it printed."""
    command = [sys.executable, "-m", "aliquot", "dashboard", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})) as server:
        try:
            yield server, server.stdout.readline().strip()
        finally:
            server.terminate()


def fetch(link, path, token=None, method="GET"):
    base, _, own = link.partition("#")
    headers = {} if token == "" else {"Authorization": f"Bearer {token or own}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(base + path, headers=headers, method=method)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def view(link, path):
    return json.loads(fetch(link, f"view/{path}")[1])["data"]
