from tests.support import run_script

PROGRAM = """
    import os, resource, signal, psutil, aliquot

    @aliquot.remote
    class Sink:
        def take(self, data):
            return os.getpid()

    aliquot.init(num_cpus=1, num_gpus=0, object_store_memory=100_000_000)
    sink, data, refs = Sink.remote(), bytes(16_000), []
    pid = aliquot.get(sink.take.remote(data))
    os.kill(pid, signal.SIGSTOP)
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 20_000_000, usual[1]))
    try:
        while True:
            refs.append(sink.take.remote(data))
    except MemoryError:
        resource.setrlimit(resource.RLIMIT_AS, usual)
    os.kill(pid, signal.SIGCONT)
    print(set(aliquot.get([*refs, sink.take.remote(data)], timeout=30)) == {pid})
"""


def test_a_call_that_finds_no_memory_raises_and_leaves_the_others_whole(tmp_path):
    done = run_script(tmp_path, PROGRAM)

    assert done.stdout == "True\n", done.stderr
