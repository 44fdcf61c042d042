import asyncio
import contextlib
import os
import socket
import subprocess

import pytest
import uvloop

from aliquot._node.store.object_store import ObjectStore
from aliquot._node.store.transfer import Transfers
from aliquot._wire import network
from aliquot._wire.addresses import split_address
from aliquot._wire.network import Listener, dial
from aliquot._wire.security import Security, read_exactly
from aliquot.exceptions import AuthenticationError, ObjectLostError
from tests.certificates import tls_environment

SECURITY = Security("a token of the cluster")


@pytest.fixture(autouse=True)
def token_file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("ALIQUOT_TOKEN", "ALIQUOT_TLS"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALIQUOT_TOKEN_FILE", str(tmp_path / "config" / "token"))
    return tmp_path / "config" / "token"


def secured(folder, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in (tls_environment(folder) | {"ALIQUOT_TOKEN": SECURITY.token}).items():
            patch.setenv(name, value)
        return Security.from_environment()


@contextlib.contextmanager
def listening(security=SECURITY):
    peers = asyncio.Queue()
    listener = Listener("127.0.0.1", 0, security, lambda *peer: peers.put_nowait(peer))
    try:
        yield listener.address, peers
    finally:
        listener.close()


def refusal(listeners, dialers):
    async def attempt():
        with listening(listeners) as (address, peers):
            with pytest.raises(ConnectionError) as caught:
                await dial(address, dialers, {})
            await asyncio.sleep(0)
            assert peers.empty()
            return caught.value

    return uvloop.run(attempt())


def test_a_head_creates_a_private_token_once(token_file):
    first = Security.from_environment(create=True)
    assert token_file.stat().st_mode & 0o777 == 0o600
    assert Security.from_environment(create=True).token == first.token
    assert first.token not in repr(first)
    assert os.listdir(token_file.parent) == ["token"]


def test_a_missing_token_says_where_to_put_it(token_file):
    with pytest.raises(AuthenticationError, match=f"{token_file}.*Copy the head's"):
        Security.from_environment()


def test_a_token_that_others_can_read_is_refused(token_file):
    Security.from_environment(create=True)
    token_file.chmod(0o644)
    with pytest.raises(AuthenticationError, match="chmod 600"):
        Security.from_environment()


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig"])
def test_a_token_reads_the_same_however_an_editor_saved_it(token_file, encoding):
    token = Security.from_environment(create=True).token
    token_file.write_bytes(f" {token}\r\n\r\n".encode(encoding))
    assert Security.from_environment().token == token


@pytest.mark.parametrize(
    "content", [b"", b"short", b"\xff" * 40, b"a" * 20 + b"\n" + b"b" * 20, b"a" * 10**6]
)
def test_a_file_that_is_no_token_is_refused(token_file, content):
    Security.from_environment(create=True)
    token_file.write_bytes(content)
    with pytest.raises(AuthenticationError, match="does not hold a token"):
        Security.from_environment()


def test_half_of_the_tls_settings_are_refused(monkeypatch):
    monkeypatch.setenv("ALIQUOT_TLS_CERT", "node.pem")
    with pytest.raises(AuthenticationError, match="Set ALIQUOT_TLS_KEY"):
        Security.from_environment(create=True)


@pytest.mark.parametrize("address", ["", "host", "host:", ":1", "host:0", "host:70000", "ray://host:10001"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        split_address(address)


@pytest.mark.parametrize("tls", [False, True])
def test_a_proved_socket_works_in_another_process(tls, tmp_path, monkeypatch):
    security, data = secured(tmp_path, monkeypatch) if tls else SECURITY, os.urandom(3 << 20)

    async def echo_through_cat():
        with listening(security) as (address, peers), await dial(address, security, {"to": 7}) as dialed:
            accepted, hello = await peers.get()
            with accepted:
                accepted.setblocking(True)
                cat = subprocess.Popen(["head", "-c", str(len(data))], stdin=accepted, stdout=accepted)
            sending = asyncio.get_running_loop().sock_sendall(dialed, data)
            _, echoed = await asyncio.gather(sending, read_exactly(dialed, len(data)))
            assert await asyncio.get_running_loop().sock_recv(dialed, 1) == b""
            return hello, echoed, cat.wait()

    assert uvloop.run(echo_through_cat()) == ({"to": 7}, data, 0)


def test_a_wrong_token_is_refused():
    assert "is not the one" in str(refusal(SECURITY, Security("a token of another cluster")))


def test_tls_on_one_end_only_is_refused_by_name(tmp_path, monkeypatch):
    security = secured(tmp_path, monkeypatch)
    assert "uses TLS" in str(refusal(security, SECURITY))
    assert "does not use TLS" in str(refusal(SECURITY, security))


def test_a_certificate_from_another_authority_is_refused(tmp_path, monkeypatch):
    ours, theirs = secured(tmp_path / "ours", monkeypatch), secured(tmp_path / "theirs", monkeypatch)
    assert "ALIQUOT_TLS_CA" in str(refusal(ours, theirs))


def test_another_version_is_refused_by_name(monkeypatch):
    def software():
        return "aliquot 9.9" if "_admit" in repr(asyncio.current_task()) else "aliquot 0.1"

    monkeypatch.setattr(network, "software", software)
    assert "runs aliquot 9.9, but this machine runs aliquot 0.1" in str(refusal(SECURITY, SECURITY))


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\n\r\n", b"aliquot1" + bytes(65)])
def test_a_connection_without_the_token_is_closed_with_nothing_decoded(sent, monkeypatch):
    decoded = []
    monkeypatch.setattr(network, "HANDSHAKE_DEADLINE", 0.05)
    monkeypatch.setattr(network.msgpack, "unpackb", decoded.append)

    async def connect():
        with listening() as (address, peers):
            reader, writer = await asyncio.open_connection(*split_address(address))
            writer.write(sent)
            await reader.read()
            writer.close()
            return peers.qsize()

    assert (uvloop.run(connect()), decoded) == (0, [])


def test_idle_connections_do_not_lock_an_agent_out(monkeypatch):
    monkeypatch.setattr(network, "_MAX_UNPROVED", 4)

    async def join():
        with listening() as (address, peers), contextlib.ExitStack() as idle:
            for _ in range(20):
                idle.enter_context(socket.create_connection(split_address(address)))
            with await dial(address, SECURITY, {"late": True}):
                accepted, hello = await peers.get()
                accepted.close()
                return hello

    assert uvloop.run(join()) == {"late": True}


def test_a_blob_is_copied_between_stores_and_an_absent_one_is_an_error(tmp_path):
    data = os.urandom(5_000_001)

    async def copy():
        source, target = (ObjectStore(8 << 20, str(tmp_path), None) for _ in range(2))
        source.view(await source.allocate(1, len(data), "writer"), len(data))[:] = data
        source.seal(1)
        serving = []

        def serve(sock, _):
            serving.append(asyncio.create_task(Transfers(source, None).serve(sock)))

        listener = Listener("127.0.0.1", 0, SECURITY, serve)
        fetcher = Transfers(target, lambda address: dial(address, SECURITY, {}))
        await fetcher.fetch(1, listener.address)
        with pytest.raises(ObjectLostError, match="no longer there"):
            await fetcher.fetch(2, listener.address)
        listener.close()
        await asyncio.gather(*serving)
        assert (len(serving), source.stats()["pinned"], target.stats()["objects"]) == (1, 0, 1)
        return target.view(*await target.pin(1, "reader")).tobytes()

    assert uvloop.run(copy()) == data


def test_a_thread_carries_tls_while_the_listeners_loop_is_busy(tmp_path, monkeypatch):
    security, peers = secured(tmp_path, monkeypatch), asyncio.Queue()

    async def send_to_a_busy_listener():
        listener = Listener("127.0.0.1", 0, security, lambda sock, hello: peers.put_nowait(sock))
        listener.carry_tls_in_a_thread()
        with await dial(listener.address, security, {}) as dialed, await peers.get() as accepted:
            listener.close()
            dialed.send(b"beat")
            for _ in range(3):  # The dialer's own relay is on this loop.
                await asyncio.sleep(0)
            accepted.settimeout(30)
            return accepted.recv(4)  # This blocks the loop.

    assert uvloop.run(send_to_a_busy_listener()) == b"beat"
