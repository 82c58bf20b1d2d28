"""Writes in place, from IR: the values are the reference's, and only the update moves."""

import pytest
import torch
from support import DEVICE, TOY_DEVICE, randn

import fuser
from fuser.dialects.text import IRError, parse_module
from fuser.runtime.compile.plan import Allocate, Update
from fuser.runtime.program import Options, Program
from fuser.runtime.reference.validation import validate


def run(signature, body, *inputs, device_spec=None):
    """Checks the outputs and the updated inputs against the reference, and gives the plan."""
    module = parse_module(f"fusion.func @main{signature} {{\n{body}\n}}")
    assert str(parse_module(str(module))) == str(module)
    program = Program(module, Options(verify_each=True, device_spec=device_spec))
    validate(program, inputs, DEVICE, lambda: program(inputs, DEVICE), None)
    return program.last_plan


def count(plan, step_class):
    return sum(isinstance(step, step_class) for step in plan.steps)


def is_in_place(plan, kernels=1):
    return len(plan.kernels) == kernels and not count(plan, Allocate | Update)


def integers(*values):
    return torch.tensor(values, device=DEVICE)


ANY_MATRIX = "f32[m, n] strides [a, b] offset o"
MATRICES = {
    "dense": lambda: randn(12, 40),
    "transposed": lambda: randn(40, 36).t(),
    "with gaps": lambda: randn(13, 83)[1:, 3::2],
    "odd": lambda: randn(5, 301)[:, 1:],
}


@pytest.mark.parametrize("layout", MATRICES)
def test_a_whole_input_in_any_layout(layout):
    x = MATRICES[layout]()
    body = f"""
      %new = fusion.add %x, %y : f32[m, n]
      %0 = fusion.update %x, %new : {ANY_MATRIX}
      fusion.return"""
    assert is_in_place(run(f"(%x: {ANY_MATRIX}, %y: f32[m, n]) -> ()", body, x, randn(*x.shape)))


def test_two_inputs_swap_in_one_kernel():
    body = """
      %a = fusion.sub %y, %x : f32[n]
      %b = fusion.neg %x : f32[n]
      %0 = fusion.update %x, %a : f32[n]
      %1 = fusion.update %y, %b : f32[n]
      fusion.return"""
    assert is_in_place(run("(%x: f32[n], %y: f32[n]) -> ()", body, randn(1001), randn(1001)))


@pytest.mark.parametrize("shape", [(40, 64), (8, 20000), (1, 3000)])
@pytest.mark.sweep
def test_a_row_that_is_walked_again_after_its_store(shape):
    body = """
      %new = fusion.add %x, %y : f32[m, n]
      %mean, %squares = fusion.welford %new dims [1] : f32[m], f32[m]
      %all = fusion.broadcast %squares dims [0] : f32[m, expanded n]
      %out = fusion.div %new, %all : f32[m, n]
      %0 = fusion.update %x, %new : f32[m, n]
      fusion.return %out"""
    signature = "(%x: f32[m, n], %y: f32[m, n]) -> (f32[m, n])"
    plan = run(signature, body, randn(*shape), randn(*shape), device_spec=TOY_DEVICE)
    assert not count(plan, Update)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("result", ["%sum", "%old"])
@pytest.mark.sweep
def test_running_statistics(dim, result):
    """With `%old`, every thread needs the value that one of them replaces."""
    shape = "expanded n, n" if dim == 0 else "n, expanded n"
    body = f"""
      %sum = fusion.sum %x dims [{dim}] : f32[n]
      %new = fusion.add %old, %sum : f32[n]
      %all = fusion.broadcast {result} dims [{1 - dim}] : f32[{shape}]
      %out = fusion.sub %x, %all : f32[n, n]
      %0 = fusion.update %old, %new : f32[n]
      fusion.return %out"""
    signature = "(%x: f32[n, n], %old: f32[n]) -> (f32[n, n])"
    plan = run(signature, body, randn(96, 96), randn(96), device_spec=TOY_DEVICE)
    assert not count(plan, Update)


@pytest.mark.parametrize(
    ("source", "target", "step", "kernels"),
    [(0, 0, 1, 1), (8, 0, 1, 1), (0, 1, 2, 1), (0, 1, 1, 2)],
    ids=["same", "apart", "interleaved", "shifted"],
)
def test_a_slice_computed_from_its_own_tensor(source, target, step, kernels):
    body = f"""
      %old = fusion.slice %x start [0, {source}] step [1, {step}] : f32[m, 8]
      %new = fusion.exp %old : f32[m, 8]
      %all = fusion.insert_slice %x, %new start [0, {target}] step [1, {step}] : f32[m, 16]
      %0 = fusion.update %x, %all : f32[m, 16]
      fusion.return"""
    plan = run("(%x: f32[m, 16]) -> ()", body, randn(50, 16))
    assert len(plan.kernels) == kernels and count(plan, Allocate | Update) == kernels - 1


def test_an_insert_slice_into_a_computed_tensor_fuses():
    body = """
      %y = fusion.exp %x : f32[m, 16]
      %all = fusion.insert_slice %y, %u start [0, 1] step [1, 3] : f32[m, 16]
      %sum = fusion.sum %all dims [1] : f32[m]
      fusion.return %sum"""
    plan = run("(%x: f32[m, 16], %u: f32[m, 4]) -> (f32[m])", body, randn(9, 16), randn(9, 4))
    assert len(plan.kernels) == 1


SCATTER = "(%x: f32[m, n], %u: f32[k, n], %at: i64[k])"
ROWS = """
  %rows = fusion.broadcast %at dims [0] : i64[k, expanded n]
  %all = fusion.scatter %x, %u, %rows dims [0] : f32[m, n]"""
UPDATE = "\n%0 = fusion.update %x, %all : f32[m, n]\n"


@pytest.mark.parametrize("rows", [(4,), (5, 0, 2), (1, 3, 1, 1)])
@pytest.mark.parametrize("length", [1, 7, 256])
@pytest.mark.sweep
def test_a_scatter_of_rows(rows, length):
    inputs = randn(6, length), randn(len(rows), length), integers(*rows)
    assert is_in_place(run(f"{SCATTER} -> ()", ROWS + UPDATE + "fusion.return", *inputs))


def test_a_scatter_leaves_an_input_alone_that_is_not_updated():
    x = randn(6, 8)
    before = x.clone()
    run(f"{SCATTER} -> (f32[m, n])", ROWS + "\nfusion.return %all", x, randn(2, 8), integers(5, 0))
    assert torch.equal(x, before)


def test_the_old_value_is_copied_if_it_is_needed_beside_the_new():
    signature = "(%x: f32[m, n] strides [a, 1] offset o, %u: f32[k, n], %at: i64[k]) -> (f32[m, n])"
    body = f"""{ROWS}
      %change = fusion.sub %all, %x : f32[m, n]
      %0 = fusion.update %x, %all : f32[m, n] strides [a, 1] offset o
      fusion.return %change"""
    plan = run(signature, body, randn(6, 10)[:, 1:9], randn(2, 8), integers(5, 0))
    assert count(plan, Update) == 1


def test_repeated_indices_all_read_the_old_value():
    body = """
      %old = fusion.gather %x, %at dim 0 : f32[k]
      %new = fusion.exp %old : f32[k]
      %all = fusion.scatter %x, %new, %at dims [0] : f32[n]
      %0 = fusion.update %x, %all : f32[n]
      fusion.return"""
    plan = run("(%x: f32[n], %at: i64[k]) -> ()", body, randn(9), integers(*[2, 7] * 300))
    assert len(plan.kernels) == 2 and not count(plan, Update)


def test_a_tensor_scattered_into_itself():
    body = """
      %all = fusion.scatter %x, %x, %at dims [0] : f32[n]
      %0 = fusion.update %x, %all : f32[n]
      fusion.return"""
    run("(%x: f32[n], %at: i64[n]) -> ()", body, randn(600), torch.randperm(600, device=DEVICE))


def test_an_empty_update_changes_nothing():
    inputs = randn(6, 8), randn(0, 8), integers().long()
    assert not run(f"{SCATTER} -> ()", ROWS + UPDATE + "fusion.return", *inputs).kernels


@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assertion ends the process")
@pytest.mark.parametrize("row", [-1, 6])
def test_a_bad_index_is_an_error_and_writes_nothing(row):
    text = f"fusion.func @main{SCATTER} -> () {{{ROWS}{UPDATE}fusion.return }}"
    memory = torch.zeros(8, 8)
    with pytest.raises(IndexError):
        Program(parse_module(text))([memory[1:7], randn(1, 8), integers(row)])
    assert not memory.any()


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("fusion.scatter %x, %x dims [0] : f32[4]", "expected 1 indices"),
        ("fusion.scatter %x, %x, %x dims [0] : f32[4]", "must be an integer"),
        ("fusion.scatter %x, %x dims [] view f32[4] offset 1 : f32[4]", "leaves the destination"),
        ("fusion.insert_slice %x, %x start [1] step [1] : f32[4]", "leaves dimension 0"),
    ],
)
def test_malformed_writes(op, message):
    with pytest.raises(IRError, match=message):
        parse_module(f"fusion.func @main(%x: f32[4]) -> () {{ %y = {op}\n fusion.return }}")


def subtraction():
    """`x -= y`, which also returns a view of `y`."""
    with fuser.FusionDefinition() as fd:
        old, other = (fd.define_tensor([-1, -1], contiguity=False) for _ in range(2))
        fd.add_output(fd.ops.sub(old, other), alias_input=old)
        fd.add_output(fd.ops.permute(other, [1, 0]))
    return fd


@pytest.mark.parametrize(
    ("views", "is_apart"),
    [
        (lambda m: (m[:8], m[8:]), True),
        (lambda m: (m[:, :20], m[:, 20:]), True),
        (lambda m: (m[:, ::2], m[:, 1::2]), True),
        (lambda m: (m, m), False),
        (lambda m: (m[1:], m[:-1]), False),
        (lambda m: (m[:, :16], m[:, :16].t()), False),
    ],
    ids=["halves", "columns", "interleaved", "same", "shifted", "transposed"],
)
def test_inputs_in_one_storage_are_read_as_they_were(views, is_apart):
    memory = randn(16, 40)
    expected = memory.clone()
    x, y = views(memory)
    old, fd = y.clone(), subtraction()
    fd.execute([views(randn(16, 40))[0], y])  # the same signature, without overlap
    (returned,) = fd.execute([x, y])
    views(expected)[0].sub_(old)
    assert torch.equal(memory, expected) and torch.equal(returned, old.t())
    assert (returned.data_ptr() == y.data_ptr()) == is_apart


def test_explain_counts_an_update_as_a_read_and_a_write():
    x, y = randn(8, 32), randn(8, 32)
    explanation = subtraction().explain([x, y])
    accesses = [(each.tensor, each.is_write) for each in explanation.kernels[0].accesses]
    assert accesses == [("in0", False), ("in0", True), ("in1", False)]
    assert explanation.bytes_moved == explanation.floor_bytes == 3 * x.nbytes


def test_explain_says_why_an_update_is_a_copy():
    x = randn(8, 8)
    with fuser.FusionDefinition() as fd:
        old = fd.from_pytorch(x)
        fd.add_output(fd.ops.add(old, fd.ops.permute(old, [1, 0])), alias_input=old)
    assert "at other places than it writes" in " ".join(str(fd.explain([x])).split())
