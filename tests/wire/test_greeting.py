from contextlib import closing

import numpy as np
import pytest

import aliquot
from aliquot._client import session
from aliquot._core import Channel
from aliquot._wire import local


def test_a_driver_of_the_first_release_gets_a_refusal_that_it_can_read_and_so_can_this_one(
    start, monkeypatch
):
    address = start()["address"]
    job = ("", "python", {}, (), "", (), b"", False, "", False, "", "")
    channel = Channel(local.connect(address).detach())
    channel.send((8, (job, "0.1.0")))
    (refusal,) = session._first_frames(channel, timeout=None)
    channel.close()

    text = f"This is aliquot 0.1.0, but the runtime is {aliquot.__version__}. Install the same."
    assert refusal == (34, (0, (9, ("ConnectionError", text), ())))

    monkeypatch.setattr(session, "__version__", "9.9")
    with pytest.raises(ConnectionError, match=r"This is aliquot 9\.9, but"), session.observe(address):
        pass


def test_a_driver_that_joins_while_the_store_is_full_hears_its_welcome_first(start):
    address = start(object_store_memory=80_000_000)["address"]
    job = session._describe_job(session.Settings(), starts_runtime=False)
    with local.connect(address) as sock:
        held = [aliquot.get(aliquot.put(np.ones(4_000_000))) for _ in range(3)]  # It asks all for garbage.
        with closing(session._join(sock, job._replace(observer=True))) as client:
            assert client.identity.address == address
    assert [array[-1] for array in held] == [1, 1, 1]
