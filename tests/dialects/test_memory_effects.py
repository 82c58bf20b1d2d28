"""`cuda.is_written` follows the memory effects that ops declare."""

import pytest
from xdsl.dialects import test
from xdsl.dialects.builtin import MemRefType, f32
from xdsl.ir import Block
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from fuser.dialects import cuda
from fuser.dialects.text import parse_module

KERNEL = """
"gpu.module"() <{sym_name = "kernels"}> ({
  "gpu.func"() <{function_type = (GLOBAL, f32, index) -> (), kernel}> ({
  ^entry(%x: GLOBAL, %scalar: f32, %i: index):
    %tile = cuda.shared 0 : memref<4xf32, 3>
    %vector = vector.broadcast %scalar : f32 to vector<4xf32>
    OP
    "gpu.return"() : () -> ()
  }) {sym_name = "kernel"} : () -> ()
}) : () -> ()
"""


def body_with(op):
    text = KERNEL.replace("OP", op).replace("GLOBAL", "memref<?xf32>")
    return cuda.gpu_funcs_of(parse_module(text))[0].body.block


@pytest.mark.parametrize(
    "op, written",
    [
        ("%v = memref.load %x[%i] : GLOBAL", []),
        ("%v = vector.load %x[%i] : GLOBAL, vector<4xf32>", []),
        ("%v = cuda.shifted_load %x[%i] within %i to %i : GLOBAL, vector<4xf32>", []),
        ("cuda.prefetch %x[%i] : GLOBAL", []),
        ("cuda.async_copy %x[%i] to %tile[%i] : GLOBAL, memref<4xf32, 3>", ["tile"]),
        ("memref.store %scalar, %x[%i] : GLOBAL", ["x"]),
        ("vector.store %vector, %x[%i] : GLOBAL, vector<4xf32>", ["x"]),
    ],
)
def test_what_an_op_writes(op, written):
    body = body_with(op)
    values = [*body.args, *(result for each in body.ops for result in each.results)]
    assert [value.name_hint for value in values if cuda.is_written(value)] == written


def test_an_op_without_declared_effects_may_write():
    block = Block(arg_types=[MemRefType(f32, [4])])
    block.add_op(test.TestOp(block.args))
    assert cuda.is_written(block.args[0])


def test_a_prefetch_is_not_dead_code():
    assert not is_trivially_dead(body_with("cuda.prefetch %x[%i] : GLOBAL").last_op.prev_op)
