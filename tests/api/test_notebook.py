"""aliquot in a real Jupyter kernel."""

import re
import sys

import pytest

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, cell, interrupt_at=None):
        """What the cell prints, shows and raises."""
        shown = []

        def collect(message):
            content = message["content"]
            text = content.get("text") or content.get("data", {}).get("text/plain") or content.get("ename")
            shown.append(text or "")
            if interrupt_at and interrupt_at in shown[-1]:
                self.manager.interrupt_kernel()

        self.client.execute_interactive(cell, output_hook=collect, timeout=60, stop_on_error=False)
        return "".join(shown)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(folder / "k"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel()
    opened = Notebook(manager)
    assert opened.run("import aliquot, time\n_ = aliquot.init(num_cpus=2)") == ""
    yield opened
    opened.client.stop_channels()
    manager.shutdown_kernel()


def test_redefining_a_function_or_a_class_takes_effect(notebook):
    for version in "12":
        notebook.run(f"@aliquot.remote\ndef f(): return {version}")
        notebook.run(f"@aliquot.remote\nclass A:\n    def f(self): return {version}")

        assert notebook.run("aliquot.get([f.remote(), A.remote().f.remote()])") == f"[{version}, {version}]"


def test_a_cell_can_await_a_reference(notebook):
    assert notebook.run("await aliquot.remote(lambda: 42).remote()") == "42"


def test_a_workers_print_shows_in_the_cell_and_interrupting_leaves_the_runtime_usable(notebook):
    cell = "ref = aliquot.remote(lambda: [print('started'), time.sleep(600)]).remote()\naliquot.get(ref)"

    assert re.search("started.*KeyboardInterrupt", notebook.run(cell, interrupt_at="started"), re.DOTALL)
    assert notebook.run("aliquot.get(aliquot.remote(lambda: 1).remote())") == "1"
