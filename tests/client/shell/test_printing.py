"""Workers' prints reach the driver's streams, and no stream can stop a call."""

import io
import sys
import threading

import aliquot
from aliquot._client.shell import printing
from aliquot._wire import messages
from tests.support import eventually, run_script


@aliquot.remote
def say(text):
    print(text, flush=True)
    return text


class Valve(io.StringIO):
    def __init__(self, error=None):
        super().__init__()
        self.entered, self.opened, self.error = threading.Event(), threading.Event(), error

    def write(self, text):
        self.entered.set()
        if self.error and "first" in text:
            raise self.error
        self.opened.wait(30)
        return super().write(text)


def test_calls_go_on_while_stdout_blocks_and_no_line_is_lost(runtime, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := Valve())
    say.remote("first")
    assert stdout.entered.wait(20)

    assert aliquot.get(say.remote("second"), timeout=20) == "second"

    stdout.opened.set()
    eventually(lambda: "first" in stdout.getvalue() and "second" in stdout.getvalue())


def test_a_stdout_that_raises_loses_only_that_line(runtime, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := Valve(RuntimeError("closed")))
    stdout.opened.set()
    say.remote("first")
    assert stdout.entered.wait(20)

    assert aliquot.get(say.remote("second"), timeout=20) == "second"
    eventually(lambda: "second" in stdout.getvalue())


def test_a_driver_that_has_closed_its_standard_streams_still_makes_calls(tmp_path):
    source = """
        import os, pathlib, aliquot
        os.closerange(0, 3)
        aliquot.init(num_cpus=1)
        say = aliquot.remote(lambda number: print("text", flush=True) or number)
        answers = [aliquot.get(say.remote(number), timeout=20) for number in range(20)]
        pathlib.Path(__file__).with_name("sum").write_text(str(sum(answers)))
    """

    run_script(tmp_path, source)

    assert (tmp_path / "sum").read_text() == "190"


def test_a_backlog_pauses_the_workers_and_only_a_far_larger_one_is_dropped(monkeypatch, capsys):
    monkeypatch.setattr(printing, "FULL", 10)
    monkeypatch.setattr(printing, "MOST_UNWRITTEN", 25)
    monkeypatch.setattr(sys, "stdout", stdout := Valve())
    sent, chores = [], []
    printer = printing.Printer(sent.append, chores.append)

    for number in range(6):
        printer.print_output(messages.Output("", 1, (f"line {number} of",)))
    assert sent == [messages.OutputBacklog(True)]

    stdout.opened.set()
    printer.close()
    chores[-1]()
    assert sent[1:] == [messages.OutputBacklog(False)]
    assert stdout.getvalue() == "line 0 of\nline 1 of\nline 2 of\n"
    assert capsys.readouterr().err.count("dropped") == 1
