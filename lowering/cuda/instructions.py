"""How the ops of the `ptx` dialect are spelled: as calls of device functions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation

from fuser.dialects import ptx
from fuser.dialects.common.attributes import BareAttr
from fuser.dialects.common.base import GpuLevelOp

# {0}, {1}, ... are the operands, {rest} is the variadic ones, and a clause goes by its name.
_CALLS = {
    "ptx.warp_id": "warp_id()",
    "ptx.warp_sync": "__syncwarp()",
    "ptx.barrier": "named_barrier<{threads}, {arrive}>({0})",
    "ptx.cluster_sync": "cluster_sync()",
    "ptx.setmaxnreg": "set_max_registers<{count}, {grow}>()",
    "ptx.mbarrier_init": "init_mbarrier({0} + {1}, {arrivals})",
    "ptx.mbarrier_expect": "expect_bytes({0} + {1}, {bytes})",
    "ptx.mbarrier_arrive": "arrive_at({0} + {1}{rest})",
    "ptx.mbarrier_wait": "wait_for_phase({0} + {1}, {2})",
    "ptx.prefetch_map": "prefetch_map({0})",
    "ptx.tma_load": "tma_load<{blocks}>({0}, {1} + {2}, {3} + {4}{rest})",
    "ptx.tma_store": "tma_store({0}, {1} + {2}{rest})",
    "ptx.tma_store_wait": "tma_store_wait<{pending}>()",
    "ptx.proxy_fence": "proxy_fence()",
    "ptx.ldmatrix": "load_matrices<{transposed}>({0} + {1}, {2} + {3})",
    "ptx.stmatrix": "store_matrices<{transposed}>({0} + {1}, {2} + {3})",
    "ptx.copy_commit": "commit_copies()",
    "ptx.copy_wait": "wait_for_copies<{pending}>()",
    "ptx.mma": "mma_sync({0} + {1}, {2}, {3} + {4})",
    "ptx.descriptor": "matrix_descriptor<{half_rows}>({0} + {1}, {panel})",
    "ptx.wgmma": "wgmma_n{columns}_{dtype}<{lhs_transposed}, {rhs_transposed}>"
    "({0} + {1}, {2}, {3}, {4})",
    "ptx.wgmma_rs": "wgmma_rs_n{columns}_{dtype}<{rhs_transposed}>({0}, {1} + {2}, {3})",
    "ptx.wgmma_fence": "wgmma_fence({rest})",
    "ptx.wgmma_commit": "wgmma_commit()",
    "ptx.wgmma_wait": "wgmma_wait<{pending}>({rest})",
}


def instruction(op: Operation, operands: Sequence[str]) -> str:
    assert isinstance(op, GpuLevelOp)
    template = _CALLS[op.name]
    clauses = dict.fromkeys(op.get_irdl_definition().properties, "false")
    for name, value in op.properties.items():
        assert isinstance(value, UnitAttr | BareAttr)
        clauses[name] = "true" if isinstance(value, UnitAttr) else value.bare()
    if isinstance(op, ptx.WgmmaOp):
        clauses["dtype"] = "_".join(dict.fromkeys(op.dtypes))
    fixed = len(re.findall(r"\{\d\}", template))
    rest = ", ".join(["", *operands[fixed:]] if fixed else operands)
    return template.format(*operands, rest=rest, **clauses)


def wgmma_functions(kernel: str) -> Iterator[str]:
    """The definitions of those that `kernel` calls. C++ cannot write an `asm` for any count of
    registers, so they are not in the prelude."""
    for columns, dtype in sorted(set(re.findall(r"\bwgmma_n(\d+)_(\w+)<", kernel))):
        count, registers, bound = _accumulators(int(columns))
        a, b, add, a_flag, b_flag = (f"%{count + number}" for number in range(5))
        left, right, *_ = dtype.split("_") * 2
        depth = {"bf16": 16, "f16": 16, "tf32": 8}.get(left, 32)
        flags = f", {a_flag}, {b_flag}" if depth == 16 else ""  # only 16 bits can be transposed
        yield (
            f"template <int A_TRANSPOSED, int B_TRANSPOSED>\n"
            f"DEVICE void wgmma_n{columns}_{dtype}(float* d, i64 a, i64 b, bool accumulates) {{\n"
            f'  asm volatile("{{ .reg .pred p; setp.ne.b32 p, {add}, 0; "\n'
            f'    "wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{left}.{right} "\n'
            f'    "{{{registers}}}, {a}, {b}, p, 1, 1{flags}; }}"\n'
            f"    : {bound}\n"
            f'    : "l"(a), "l"(b), "r"((int)accumulates), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED));\n'
            f"}}\n"
        )
    for columns, dtype in sorted(set(re.findall(r"\bwgmma_rs_n(\d+)_(\w+)<", kernel))):
        count, registers, bound = _accumulators(int(columns))
        *a_parts, b, b_flag = (f"%{count + number}" for number in range(6))
        a_bound = ", ".join(f'"r"(a[{number}].words[0])' for number in range(4))
        yield (
            f"template <int B_TRANSPOSED, class Pair>\n"
            f"DEVICE void wgmma_rs_n{columns}_{dtype}(float* d, const Pair* a, i64 b) {{\n"
            f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} "\n'
            f'    "{{{registers}}}, {{{", ".join(a_parts)}}}, {b}, 1, 1, 1, {b_flag};"\n'
            f"    : {bound}\n"
            f'    : {a_bound}, "l"(b), "n"(B_TRANSPOSED));\n'
            f"}}\n"
        )


def _accumulators(columns: int) -> tuple[int, str, str]:
    """How many a thread has, their names in an `asm`, and what those are bound to."""
    numbers = range(columns // 2)
    registers = ", ".join(f"%{number}" for number in numbers)
    return len(numbers), registers, ", ".join(f'"+f"(d[{number}])' for number in numbers)
