import asyncio
import os
import select

from hypothesis import given, settings
from hypothesis import strategies as st

from aliquot._node.processes import output
from aliquot._node.processes.output import LONGEST_LINE, LineSplitter


def split(*chunks, now=0.0):
    splitter = LineSplitter()
    return [line for chunk in chunks for line in splitter.feed(chunk, now)] + splitter.finish()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("aé🙂 \x0c", min_size=1)), st.sampled_from(["\n", "\r\n"]), st.integers(1, 7))
def test_lines_come_whole_wherever_reads_cut_them(lines, end, size):
    data = "".join(line + end for line in lines).encode()

    assert split(*(data[start : start + size] for start in range(0, len(data), size))) == lines


def test_blank_lines_and_bytes_that_are_not_utf8_are_kept():
    assert split(b"\ncaf\xe9\n\n", b"\xf0\x9f") == ["", "caf\\xe9", "", "\\xf0\\x9f"]


def test_an_endless_line_comes_in_bounded_pieces():
    pieces = split(*[b"x" * 65536] * 300)

    assert sum(map(len, pieces)) == 300 * 65536
    assert max(map(len, pieces)) <= LONGEST_LINE + 65536


def test_a_progress_bar_shows_once_a_second_and_at_its_end():
    for frame in (b"\r%d%%", b"%d%%\r"):
        splitter = LineSplitter()
        shown = [line for step in range(101) for line in splitter.feed(frame % step, step / 32)]

        assert shown + splitter.feed(b"\n", 4) == ["0%", "32%", "64%", "96%", "100%"]


def test_a_line_that_was_shown_unfinished_is_not_shown_again():
    splitter = LineSplitter()
    splitter.feed(b"loading", 0)
    splitter.feed(b"...", 0.5)
    assert splitter.waiting_since == 0

    assert splitter.show_unfinished(1) == ["loading..."]
    assert splitter.feed(b"\n\nnext\n", 2) == ["", "next"]


async def test_an_unfinished_line_comes_while_the_worker_runs(node, monkeypatch):
    monkeypatch.setattr(output, "UNFINISHED_SECONDS", 0.01)
    worker = node.spawn("os.write(1, b'half'); linger()")
    assert await node.first_line(worker) == "half"

    node.supervisor.kill(worker)
    await node.exit(worker)

    assert node.lines[worker, 1] == ["half"]


async def test_a_flood_a_huge_line_and_buffered_output_all_arrive_in_order(node):
    source = """
import ctypes
for n in range(20_000):
    print(n)
print("x" * 5_000_000)
print("from Python", end=" ")
ctypes.CDLL(None).printf(b"and from C")
"""
    assert await node.run(source) == [*map(str, range(20_000)), "x" * 5_000_000, "from Python and from C"]


async def test_the_stderr_tail_is_short(node):
    exit = await node.exit(node.spawn("for n in range(5000): print(n, file=sys.stderr)"))

    assert exit.stderr_tail.split("\n") == [str(n) for n in range(4980, 5000)]


async def printed_while_paused(node, source):
    """Start a worker, and return it once it has run `source` with output paused."""
    node.supervisor.pause_output()
    reader, writer = os.pipe()
    worker = node.spawn(f"{source}; os.close(fds[0]); print('y' * 1_000_000)", fds=[writer])
    await asyncio.to_thread(select.select, [reader], [], [], 60)
    os.close(reader)
    return worker


async def test_a_pause_holds_a_worker_back_and_loses_nothing(node):
    worker = await printed_while_paused(node, "print('first')")
    assert await node.run("print('an exit still delivers')") == ["an exit still delivers"]
    assert worker not in node.exits and node.lines[worker, 1] == []

    node.supervisor.resume_output()
    await node.exit(worker)

    assert node.lines[worker, 1] == ["first", "y" * 1_000_000]


async def test_holding_one_workers_output_leaves_the_others_free(node):
    reader, writer = os.pipe()
    held = node.spawn("print('ready'); os.read(fds[0], 1); print('y' * 1_000_000)", fds=[reader])
    await node.first_line(held)
    node.supervisor.hold_output(held, True)
    os.close(writer)

    assert await node.run("print('x' * 1_000_000)") == ["x" * 1_000_000]
    assert node.lines[held, 1] == ["ready"]
    node.supervisor.hold_output(held, False)
    await node.exit(held)
    assert node.lines[held, 1] == ["ready", "y" * 1_000_000]
