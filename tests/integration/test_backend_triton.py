"""Triton kernels in compiled graphs. Without a GPU, Python stands in for the kernel."""

import pytest
import torch
from support import DEVICE, needs_gpu, randn
from support.backend import aten_calls, compiled, fresh_dynamo  # noqa: F401
from torch._higher_order_ops import triton_kernel_wrap as wrap
from torch.testing import assert_close

from fuser.frontend.torch_backend import cache_keys


class Accumulate:
    """Like a kernel, it takes addresses and a length, and knows nothing of strides."""

    arg_names = "x", "out", "n"

    def __init__(self):
        self.addresses = []

    def __getitem__(self, grid):
        return self.run

    def run(self, x, out, n):
        self.addresses.append(out.data_ptr())
        out.as_strided([n], [1]).add_(x.as_strided([n], [1]))


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(wrap, "get_mutated_tensors", lambda *args, **kwargs: ["out"])
    made, table = Accumulate(), wrap.kernel_side_table
    numbers = {
        "kernel_idx": table.add_kernel(made),
        "constant_args_idx": table.add_constant_args({}),
    }

    @torch.compiler.allow_in_graph
    def launch(x, out):
        arguments = {"x": x, "out": out, "n": x.numel()}
        settings = {"grid": [(x.numel(), 1, 1)], "tma_descriptor_metadata": {}}
        wrap.triton_kernel_wrapper_mutation(**numbers, **settings, kwargs=arguments)

    yield launch, made.addresses
    table.reset_table()


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_runs_between_kernels_without_a_clone(kernel, dynamic):
    launch, _ = kernel

    def function(x):
        before = x.cos().contiguous()
        launch(x.t().sin(), out := before * 2)
        return out.exp() + before

    run, x = compiled(function, dynamic), randn(3, 5)
    assert_close(run(x), function(x))
    with aten_calls() as calls:
        run(x)
    assert "clone" not in calls and "sin" not in calls


def test_it_writes_to_an_input_itself(kernel):
    launch, addresses = kernel
    pool, x = torch.zeros(4, 8, device=DEVICE), randn(8)
    compiled(lambda pool, x: launch(x * 2, pool[1]))(pool, x)
    assert addresses == [pool[1].data_ptr()]
    assert_close(pool.sum(0), x * 2)


def test_its_number_never_reaches_another_process():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(wrap.triton_kernel_wrapper_mutation, (), {"kernel_idx": 0}))
    assert "triton" in cache_keys.objection(torch.fx.GraphModule({}, graph), [])


@needs_gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.filterwarnings("error:fuser")
def test_a_real_kernel(cuda_graphs):
    pytest.importorskip("triton")
    from support.triton_kernels import doubled

    def function(x):
        return doubled(x.sin()) + 1

    run = compiled(function, cuda_graphs=cuda_graphs)
    for x in (randn(1000) for _ in range(4)):
        assert_close(run(x), function(x))
