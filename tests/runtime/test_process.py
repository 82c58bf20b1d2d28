"""What a long-lived process relies on: forks, memory, and parts of a GPU."""

import gc

import pytest
import torch
from support import define
from support.programs import centered, check_centered, run_python

from fuser.dialects.common import expr
from fuser.runtime import program
from fuser.runtime.common import devices
from fuser.runtime.launch.executable import BoundPlan

FORKS_DURING_COMPILES = """
import gc, os, signal, threading, time, torch
from support import define
from support.programs import centered, check_centered

def call(length):
    x = torch.randn(3, length)
    check_centered(fd.execute([x]), x)

torch.set_num_threads(1)
fd = define(centered, [torch.randn(3, 5)])
call(5)
for length in (40, 333):
    thread = threading.Thread(target=call, args=(length,))
    thread.start()
    while gc.isenabled() and thread.is_alive():
        time.sleep(0.001)
    if not (child := os.fork()):
        signal.alarm(60)
        call(length)
        os._exit(0 if gc.isenabled() else 1)
    print(os.waitpid(child, 0)[1])
    thread.join()
"""


@pytest.mark.slow
def test_a_child_that_was_forked_during_a_compile_can_compile():
    assert run_python(FORKS_DURING_COMPILES, CUDA_VISIBLE_DEVICES="").split() == ["0", "0"]


@pytest.mark.slow
def test_clearing_the_caches_frees_the_index_expressions():
    def count():
        program.clear_caches()
        gc.collect()
        return len(expr._INSTANCES)

    before = count()
    for number in range(3 * expr._MAX_REMEMBERED):
        expr.symbol("n") * number
    assert len(expr._INSTANCES) <= before + 2 * expr._MAX_REMEMBERED + 10
    assert count() <= before


@pytest.mark.slow
def test_a_cluster_that_the_driver_refuses_is_halved_until_it_fits(monkeypatch):
    def bind(executable, *args):
        if (blocks := executable.plan.kernels[0].config.cluster) > 2:
            raise devices.ClusterTooLarge("no room", blocks)
        return BoundPlan(executable, *args)

    monkeypatch.setattr(program, "BoundPlan", bind)
    monkeypatch.setattr(devices, "_cluster_limits", {})
    x = torch.randn(9, 100_000)
    fd = define(centered, [x])
    assert fd._program().plan([x], x.device)[0].kernels[0].config.cluster > 2
    check_centered(fd.execute([x]), x)
    assert all(kernel.config.cluster <= 2 for kernel in fd._program().last_plan.kernels)
