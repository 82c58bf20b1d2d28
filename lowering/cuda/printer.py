"""Prints a `gpu.func` as CUDA C++, op by op."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from xdsl.context import Context
from xdsl.dialects import arith, gpu, memref, scf, vector
from xdsl.dialects.builtin import FloatAttr, MemRefType, ModuleOp, VectorType, bf16, f16
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.target import Target

from fuser.dialects import cuda, ptx
from fuser.dialects.common.locations import Place, place
from fuser.dialects.fusion.ops import GraphOp
from fuser.dialects.sched.kernel import KernelOp
from fuser.dialects.text import IRError
from fuser.lowering.cuda.device_library import prelude_for
from fuser.lowering.cuda.instructions import instruction
from fuser.lowering.cuda.line_marks import CudaStatement, marked, with_check_places
from fuser.lowering.cuda.spelling import expression, literal, type_name

# {0}, {1}, ... are the operands, and {N} is what `_element_count` gives.
_STATEMENTS = {
    "gpu.barrier": "__syncthreads();",
    "cuda.open_mailboxes": "mbarrier_init({0}, {N});",
    "cuda.await_cluster": "cluster_wait();",
    "cuda.send": "store_async({0}, {1} + {2}, {3}, {4} + {5});",
    "cuda.receive": "mbarrier_wait({0} + {1}, {2}, {3});",
    "cuda.release_next": "launch_dependents();",
    "cuda.await_previous": "grid_dependency_wait();",
    "cuda.async_copy": "async_copy<{N}>({2} + {3}, {0} + {1});",
    "cuda.async_wait": "async_wait();",
    "cuda.prefetch": "prefetch({0} + {1});",
    "cuda.keep_packed": "keep_packed({0});",
    "cuda.check_index": "check_index({0});",
    "memref.store": "{1}[{2}] = {0};",
    "vector.store": "store_vector({1} + {2}, {0});",
}
# These depend on when and where they run, so each gets a line of its own.
_READS = {
    "memref.load": "{0}[{1}]",
    "vector.load": "load_vector<{N}>({0} + {1})",
    "cuda.shifted_load": "shifted_load<{N}>({0}, {1}, {2}, {3})",
    "cuda.shuffle": "__shfl_xor_sync(~0u, {0}, {1})",
}
_HALF_ZEROS = FloatAttr(0.0, f16), FloatAttr(0.0, bf16)
_MAX_INLINED_LENGTH = 60

Places = Callable[[Operation], Place | None]


@dataclass(frozen=True)
class CudaTarget(Target):
    """`-t cuda`. With `prelude=false`, the kernels alone. `#line` marks give the files that
    `loc(...)` names in the IR and, with `lines=true`, the lines of the IR itself."""

    name = "cuda"
    prelude: bool = True
    lines: bool = False

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        funcs = cuda.gpu_funcs_of(module)
        for op in module.walk():
            if isinstance(op, GraphOp | KernelOp):
                raise IRError.at(op, "only the GPU level prints as CUDA; add -p fusion-to-gpu")
        own = None if self.lines else place(module)

        def places(op: Operation) -> Place | None:
            where = place(op)
            return None if where and own and where.file == own.file else where

        for bits in (32, 64):
            group = [func for func in funcs if cuda.KernelConfig.of(func).index_bits == bits]
            text = "\n".join(print_kernel(func, places) for func in group)
            if group and self.prelude:
                text = f"{_prelude(text, bits)}\n{text}"
            # Each width has its own `Index`.
            is_mixed = 0 < len(group) < len(funcs)
            output.write(f"namespace index{bits} {{\n{text}}}\n" if is_mixed else text)


def print_source(func: gpu.FuncOp, places: Places | None = None) -> str:
    """A whole translation unit for one kernel."""
    kernel = print_kernel(func, places)
    return f"{_prelude(kernel, cuda.KernelConfig.of(func).index_bits)}\n{kernel}"


def print_kernel(func: gpu.FuncOp, places: Places | None = None) -> str:
    if places is None:
        return "".join(f"{text}\n" for text, _ in statements_of(func, lambda op: None))
    source = "".join(f"{line}\n" for line in marked(statements_of(func, places)))
    checks = (op for op in func.walk() if isinstance(op, cuda.CheckIndexOp))
    return with_check_places(source, map(places, checks))


def statements_of(func: gpu.FuncOp, places: Places) -> list[CudaStatement]:
    """The kernel's lines. Ops from different source lines are never printed as one statement."""
    return _Printer(func, places).run()


def _prelude(kernel: str, index_bits: int) -> str:
    without_file_names = re.sub(r'"[^"\n]*"', "", kernel)
    return prelude_for(without_file_names, index_bits)


class _Printer:
    def __init__(self, func: gpu.FuncOp, places: Places) -> None:
        self._func, self._places = func, places
        self._place: Place | None = None
        self._lines: list[CudaStatement] = []
        self._depth = 1
        self._text: dict[SSAValue, str] = {}
        self._counts: dict[str, int] = {}

    def run(self) -> list[CudaStatement]:
        config, name = cuda.KernelConfig.of(self._func), self._func.sym_name.data
        if not (name.isascii() and name.isidentifier()):
            raise IRError.at(self._func, "the name must be a plain identifier")
        maps = [op.result for op in ptx.tensor_maps_of(self._func)]
        parameters = ",\n    ".join(map(self._parameter, (*self._func.body.block.args, *maps)))
        bounds = f"{config.threads}, {config.min_blocks}" if config.min_blocks else config.threads
        cluster = f" __cluster_dims__({config.cluster}, 1, 1)" if config.cluster > 1 else ""
        if config.shared_bytes:
            alignment = ptx.SWIZZLE_BYTES if maps else 16
            self._line(f"extern __shared__ __align__({alignment}) char shared[];")
        self._block(self._func.body.block)
        head = f'extern "C" __global__ void{cluster} __launch_bounds__({bounds}) {name}('
        return [
            CudaStatement(f"{head}\n    {parameters}) {{", None),
            *self._lines,
            CudaStatement("}", None),
        ]

    def _parameter(self, value: SSAValue) -> str:
        if isinstance(value.type, cuda.ColumnType | ptx.TensorMapType):
            # Without __grid_constant__, each thread might get a copy of its own.
            return f"const __grid_constant__ {type_name(value.type)} {self._declare(value)}"
        if not isinstance(value.type, MemRefType):
            return f"{type_name(value.type)} {self._declare(value)}"
        element = type_name(cuda.element_type(value))
        if cuda.KernelConfig.of(self._func).starts_early:
            # Loads through a const __restrict__ pointer may be moved ahead of griddepcontrol.wait.
            return f"{element}* {self._declare(value)}"
        qualifier = "" if cuda.is_written(value) else "const "
        return f"{qualifier}{element}* __restrict__ {self._declare(value)}"

    def _declare(self, value: SSAValue) -> str:
        """A hinted name ends in an underscore and a number, unlike any in C++ or the prelude."""
        stem = re.sub(r"\W|^_+", "", value.name_hint or "", flags=re.ASCII)
        stem = f"{stem}_" if stem[:1].isalpha() else "v"
        number = self._counts[stem] = self._counts.get(stem, -1) + 1
        self._text[value] = f"{stem}{number}"
        return self._text[value]

    def _line(self, text: str) -> None:
        self._lines.append(CudaStatement("  " * self._depth + text, self._place))

    def _define(self, value: SSAValue, text: str) -> None:
        name = type_name(value.type)
        constant = f"{name} const" if isinstance(value.type, MemRefType) else f"const {name}"
        self._line(f"{constant} {self._declare(value)} = {text};")

    def _operand(self, value: SSAValue) -> str:
        text = self._text[value]
        is_atomic = not text.startswith("-") and not re.search(r"\s", _without_brackets(text))
        return text if is_atomic else f"({text})"

    def _block(self, block: Block, targets: tuple[SSAValue, ...] = ()) -> None:
        outer = self._place
        for op in block.ops:
            self._place = self._place_of(op) or outer
            if isinstance(op, scf.YieldOp):
                for target, value in zip(targets, op.operands):
                    self._line(f"{self._text[target]} = {self._text[value]};")
            elif not isinstance(op, gpu.ReturnOp | ptx.TensorMapOp):
                self._op(op)
        self._place = outer

    def _place_of(self, op: Operation) -> Place | None:
        """A store that has no source line takes that of the value which it stores."""
        source = op.value.owner if isinstance(op, memref.StoreOp) else None
        return self._places(op) or (self._places(source) if isinstance(source, Operation) else None)

    def _nested(self, head: str, block: Block, targets: tuple[SSAValue, ...] = ()) -> None:
        self._line(head)
        self._depth += 1
        self._block(block, targets)
        self._depth -= 1

    def _op(self, op: Operation) -> None:
        if isinstance(op, arith.ConstantOp):
            is_half_zero = op.value in _HALF_ZEROS
            self._text[op.result] = (
                f"{type_name(op.result.type)}{{}}" if is_half_zero else literal(op)
            )
        elif isinstance(op, scf.ForOp):
            self._for(op)
        elif isinstance(op, scf.IfOp):
            self._if(op)
        elif isinstance(op, memref.AllocaOp | cuda.SharedOp):
            self._array(op)
        elif isinstance(op, vector.LoadOp) and isinstance(op.base.owner, memref.AllocaOp):
            at = " + ".join(map(self._operand, op.operands))
            self._define(op.result, f"{type_name(op.result.type)}::of({at})")
        elif isinstance(op, vector.LoadOp) and op.nontemporal:
            self._from_template(op, "load_once<{N}>({0} + {1})")
        elif op.dialect_name() == "ptx":
            text = instruction(op, [self._operand(operand) for operand in op.operands])
            self._define(op.results[0], text) if op.results else self._line(f"{text};")
        elif isinstance(op, cuda.CheckIndexOp) and ptx.tensor_maps_of(self._func):
            self._from_template(op, "trap_unless({0});")
        elif isinstance(op, cuda.AtomicOp):
            self._from_template(op, f"atomic_{op.kind.data}({{1}}, {{2}}, {{0}});")
        elif isinstance(op, cuda.AsyncCopyOp) and op.count:
            self._from_template(op, "copy_or_zero<{N}>({2} + {3}, {0} + {1}, {4});")
        elif template := _STATEMENTS.get(op.name) or _READS.get(op.name):
            self._from_template(op, template)
        else:
            self._pure(op)

    def _from_template(self, op: Operation, template: str) -> None:
        needs_brackets = " + " in template
        operands = [self._operand(v) if needs_brackets else self._text[v] for v in op.operands]
        text = template.format(*operands, N=_element_count(op))
        if op.results:
            self._define(op.results[0], text)
        else:
            self._line(text)

    def _pure(self, op: Operation) -> None:
        text = expression(op, [self._operand(operand) for operand in op.operands])
        if text is None:
            raise IRError.at(op, "this op has no spelling in CUDA")
        result = op.results[0]
        user = result.get_user_of_unique_use()
        is_near = (
            user and user.parent is op.parent and self._places(op) in (None, self._places(user))
        )
        if is_near and len(text) <= _MAX_INLINED_LENGTH and not result.name_hint:
            self._text[result] = text
        else:
            self._define(result, text)

    def _array(self, op: memref.AllocaOp | cuda.SharedOp) -> None:
        array = op.results[0]
        assert isinstance(array.type, MemRefType)
        element, name = type_name(cuda.element_type(array)), self._declare(array)
        if isinstance(op, cuda.SharedOp):
            self._line(f"{element}* const {name} = ({element}*)(shared + {op.offset.value.data});")
        else:
            self._line(f"{element} {name}[{array.type.element_count()}];")
            if any(isinstance(use.operation, ptx.WgmmaOp) for use in array.uses):
                self._line(f"define_accumulators({name});")

    def _for(self, op: scf.ForOp) -> None:
        if op.results:
            raise IRError.at(op, "loops cannot carry values; use a memref.alloca")
        counter = op.body.block.args[0]
        start, end, step = map(self._operand, op.operands)
        name = self._declare(counter)
        self._line("#pragma unroll" if cuda.UNROLL in op.attributes else "#pragma unroll 1")
        advance = f"++{name}" if step == "1" else f"{name} += {step}"
        head = f"for ({type_name(counter.type)} {name} = {start}; {name} < {end}; {advance}) {{"
        self._nested(head, op.body.block)
        self._line("}")

    def _if(self, op: scf.IfOp) -> None:
        for result in op.results:
            self._line(f"{type_name(result.type)} {self._declare(result)};")
        self._nested(f"if ({self._text[op.cond]}) {{", op.true_region.block, tuple(op.results))
        if op.false_region.blocks:
            self._nested("} else {", op.false_region.block, tuple(op.results))
        self._line("}")


def _element_count(op: Operation) -> int:
    """The slots of a copy. For other ops, the elements of the result or else the first operand."""
    if isinstance(op, cuda.AsyncCopyOp):
        return op.slot_count
    type_ = next((value.type for value in (*op.results, *op.operands)), None)
    return type_.element_count() if isinstance(type_, VectorType | MemRefType) else 1


def _without_brackets(text: str) -> str:
    while (shorter := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", text)) != text:
        text = shorter
    return text
