import platform
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes
import resource
import jax
from ocl.train.cpu_memory import reusing_scratch_memory
from ocl.distributed.mesh import Devices

devices, x = Devices(), jax.numpy.ones((4096, 8))
step = jax.jit(lambda x: jax.numpy.tanh(x @ x.T) @ x).lower(x).compile()

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(x).block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = min(faults() for _ in range(4))
with reusing_scratch_memory(step, devices):
    inside = min(faults() for _ in range(30))  # In some steps, the threads of the matrix product fault pages in too.
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
is_mapped = libc.malloc(ctypes.c_size_t(2**31)) > libc.sbrk(0)  # larger than any hole in the heap
print(step.memory_analysis().temp_size_in_bytes // 2**21, before, inside, int(is_mapped))
"""


@pytest.mark.smoke
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_a_step_faults_its_scratch_memory_in_only_once_and_the_setting_is_undone():
    huge_pages, before, inside, is_undone = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert inside < huge_pages <= before  # mapping it anew takes a fault for each page, however large the pages are
    assert is_undone
