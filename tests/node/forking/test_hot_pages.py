import os
import subprocess
import sys

import pytest

# Not in pytest's process, which has threads and must not be forked.
SCRIPT = """
import mmap, os, resource
from aliquot._node.forking.hot_pages import HotPages

memory = mmap.mmap(-1, 400 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
memory[:] = pattern = bytes(range(256)) * (len(memory) // 256)
hot, (request, sender) = HotPages(), os.pipe()

def faults_in_a_child(pages):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    hot.copy(request)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for page in pages:
        memory[page * mmap.PAGESIZE + 1] = 1
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    hot.learn_from(os.getpid())
    os._exit(round(faults / 100) if memory[:] == pattern else 99)

found = [faults_in_a_child(range(count)) for count in (200, 200, 400, 400)]
os.write(sender, b"!")
print(*found, faults_in_a_child(range(200)))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="this kernel does not show pages")
def test_a_spare_copies_what_all_before_it_wrote_unless_its_request_has_come():
    hundreds = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()

    assert hundreds == ["2", "0", "2", "2", "2"]
