"""Updates under torch.compile have eager's effects, and move only what changes."""

import pytest
import torch
from support import DEVICE, randn
from support.backend import (
    aten_calls,
    compiled,
    fresh_dynamo,  # noqa: F401
)

import fuser

POOL = 6, 64, 32
ADDRESSES = []


@torch.library.custom_op("in_place::write_row", mutates_args=["pool"])
def write_row(pool: torch.Tensor, row: torch.Tensor) -> None:
    ADDRESSES.append(pool.data_ptr())
    pool[..., 1, :] += row


@torch.library.custom_op("in_place::count", mutates_args=["counters", "unused"])
def count(
    counters: list[torch.Tensor], unused: torch.Tensor | None, step: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    for number, counter in enumerate(counters, 1):
        counter += number * step.sum()
    return step + 1, step * 2


@count.register_fake
def _(counters, unused, step):
    return torch.empty_like(step), torch.empty_like(step)


def arguments():
    torch.manual_seed(0)
    return randn(*POOL), randn(2, 32), torch.tensor([5, 2], device=DEVICE)


def assert_same_effects(function, make=arguments, **options):
    ours, theirs = make(), make()
    torch.testing.assert_close(compiled(function, **options)(*ours), function(*theirs))
    torch.testing.assert_close(ours, theirs)


def bytes_moved(function, *inputs):
    graphs = fuser.report(function, *inputs).graphs
    fused = (region.count * region.fused_bytes for graph in graphs for region in graph.regions)
    return sum(fused) + sum(graph.copied_bytes for graph in graphs)


def run(statements):
    """The function `(x, u, i)` with that body."""
    names = {"torch": torch, "write_row": write_row}
    exec(f"def function(x, u, i): {statements}", names)
    return names["function"]


SMALL_UPDATES = [
    "x[1, 3:5] = u",
    "x[2, 7:11:2] *= u.exp()",
    "x[:, i] = u",
    "x[i, -i] = u.half().float()",
    "x[i, :, i] = 1.5",
    "x[3].index_copy_(0, i, u + 1); return x[3, :4].sum()",
    "x[0, :2].scatter_(1, i[:, None], u)",
    "x[4].index_fill_(0, -i, 2.0)",
    "x.view(-1, 32)[i] = u; return x[1:]",
    "x.transpose(0, 1)[5, 1:3] = u",
    "x[0, :2] = u; y = x[0] @ u.t(); x[1, :2] = u; return y, x[1] @ u.t()",
    "old = x[1, i] * 2; x[1, i] = u; return old + x[1, i]",
    "a, b = x[0, 0].clone(), x[0, 1].clone(); x[0, 0] = b; x[0, 1] = a",
    "x[0, 1:9] = x[0, :8] + 1",
    "x.index_put_((i, i), u, accumulate=True)",
    "x[1:][2, ::2].index_add_(0, i, u)",
    "write_row(x, u[0]); return x[0, 1] * 2",
    "write_row(x[2:4, 1:], u[0]); write_row(x[5], u[1])",
]


@pytest.mark.parametrize("statements", SMALL_UPDATES)
def test_an_update_moves_only_its_own_elements(statements):
    assert_same_effects(run(statements))
    x, *others = arguments()
    assert bytes_moved(run(statements), x, *others) < x.nbytes / 8


@pytest.mark.parametrize(
    "statements",
    [
        "y = x.index_copy(1, i, x[:, :2]); return y, x * 2",
        "y = (x * 2).transpose(0, 1); y[i] = u[0]; y[3, i] += u; return y",
        "old = x.clone(); x[:, i] = u; return old - x",
        "x[x > 0] = 0; x[:, x[0, :, 0] < 0] = u[0, 0]",
        "x.copy_(x.flip(0).index_add(0, i, x[:2]))",
        "y = x[0, :32]; y.copy_(y.t().index_add(0, i, u))",
        "x[:1, 0].index_copy_(0, i * 0, u[:1].expand(2, 32))",
        "y = x + 1; write_row(y[1:], u[0]); return y",
    ],
)
def test_writes_that_are_not_small_updates_of_an_input(statements):
    assert_same_effects(run(statements))


@pytest.mark.parametrize("statements", [SMALL_UPDATES[n] for n in (1, 2, -1)])
def test_dynamic_sizes_and_an_input_with_gaps(statements):
    def with_gaps():
        _, *others = arguments()
        return randn(7, 65, 33)[1:, 1:, 1:], *others

    assert_same_effects(run(statements), with_gaps, dynamic=True)


def test_a_whole_update_is_one_read_and_one_write():
    function, (x, *others) = run("return x.mul_(0.9).add_(1)[1:]"), arguments()
    assert_same_effects(function)
    assert bytes_moved(function, x, *others) == 2 * x.nbytes


def test_a_copy_of_a_misaligned_input_is_allocated_with_its_offset():
    def function(x, rows):
        x[rows] = 1.0
        x.index_add_(0, rows, x.t()[:2].sin())
        return x.sum(0)

    memory, rows = randn(10, 11), torch.tensor([3, 1], device=DEVICE)
    ours, theirs = (memory.clone()[1:9, 2:10] for _ in range(2))
    torch.testing.assert_close(
        (compiled(function)(ours, rows), ours), (function(theirs, rows), theirs)
    )


@pytest.mark.parametrize("has_reshape_in_place", [False, True])
def test_views_of_an_updated_input_with_gaps(has_reshape_in_place):
    def function(x):
        y = x.mul_(2)[1:]
        if has_reshape_in_place:
            return (y + 1).t_()
        return y, x.view(-1), x.chunk(2, 1)[1].expand(x.size(0) - 1, -1, -1), x + 1

    run = compiled(function, dynamic=True)
    for rows, columns in (4, 12), (5, 16):
        memory = randn(rows, columns)
        ours, theirs = memory.clone(), memory.clone()
        actual, expected = run(ours[:, ::2]), function(theirs[:, ::2])
        torch.testing.assert_close((actual, ours), (expected, theirs), check_stride=True)


@pytest.mark.parametrize("statements", ["x.add_(1); u.copy_(old)", "x.copy_(old)"])
@pytest.mark.parametrize(
    "view",
    [
        "x.as_strided((4, 4), (1, 4))",
        "x.as_strided((4, 4), (1, 4)).T.as_strided((4, 4), (1, 4)).T",
        "torch.view_as_real(torch.view_as_complex(x.view(8, 2))).view(4, 4)",
    ],
)
def test_a_clone_of_a_view_that_torch_makes_keeps_the_old_value(view, statements):
    function, (x, u) = run(f"old = {view}.clone(); {statements}"), randn(2, 4, 4)
    assert_same_effects(function, lambda: (x.clone(), u.clone(), None))


def test_inputs_that_overlap_only_in_a_later_call():
    def function(x, y):
        x.mul_(2)
        return y + 1

    run, (x, y) = compiled(function), randn(2, 6)
    run(x.clone(), y.clone())
    ours, theirs = x.clone(), x.clone()
    with pytest.warns(RuntimeWarning, match="overlaps another input"):
        result = run(ours, ours[:])
    torch.testing.assert_close((result, ours), (function(theirs, theirs[:]), theirs))


def test_a_write_to_an_input_that_overlaps_itself():
    memory = torch.tensor([1.0, 2, 3], device=DEVICE)
    compiled(run("x[1] = 0"))(memory.unfold(0, 2, 1), None, None)
    assert memory.tolist() == [1, 0, 0]


@pytest.mark.parametrize("is_second_form", [False, True])
@pytest.mark.parametrize("view", ["x", "x[2]", "x[1:4]"])
def test_a_custom_op_gets_the_real_buffer(view, is_second_form):
    x, u, i = arguments()
    with torch._inductor.config.patch(enable_auto_functionalized_v2=is_second_form):
        assert_same_effects(run(f"write_row({view}, u[0])"))
        compiled(run(f"write_row({view}, u[0])"))(x, u, i)
    assert ADDRESSES[-1] == eval(view).data_ptr()


@pytest.mark.parametrize("is_second_form", [False, True])
def test_equal_operands_of_a_custom_op_keep_their_own_memory(is_second_form):
    def function(x, u, i):
        first, second, step = torch.ones_like(u), torch.ones_like(u), torch.ones_like(u)
        return count([first, x, second], None, step), first * 1, second * 1

    with torch._inductor.config.patch(enable_auto_functionalized_v2=is_second_form):
        assert_same_effects(function)


def test_an_input_is_not_written_before_a_fence_that_the_write_follows():
    seen = []

    @torch.library.custom_op("in_place::look", mutates_args=[])
    def look(_: torch.Tensor) -> None:
        seen.append(x.clone())

    def function(x, u):
        y = x * 2
        look(u)
        x.copy_(y)

    look.register_fake(lambda _: None)
    torch.fx.node.has_side_effect(torch.ops.in_place.look.default)
    x, u, _ = arguments()
    old = x.clone()
    compiled(function)(x, u)
    torch.testing.assert_close([*seen, x], [old, old * 2])


def test_repeated_indices_stay_with_torch_when_it_is_deterministic():
    function = compiled(run("x[i] = u[:, None]"))
    torch.use_deterministic_algorithms(True)
    try:
        function(*arguments())
        with aten_calls() as calls:
            function(*arguments())
    finally:
        torch.use_deterministic_algorithms(False)
    assert calls["index_put_"] == 1


@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assertion ends the process")
@pytest.mark.parametrize("statements", ["x[i + 1] = 0", "x[:1].index_fill_(0, i, 0)"])
def test_a_bad_index_is_an_error(statements):
    with pytest.raises(IndexError):
        compiled(run(statements))(*arguments())


def test_an_update_counts_as_one_version():
    x, u, i = arguments()
    compiled(run("x.add_(1); u[0] = 0"))(x, u, i)
    assert (x._version, u._version) == (1, 1)


@pytest.mark.slow
def test_a_static_cache_is_updated_without_a_copy():
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(
        vocab_size=16,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(config).to(DEVICE).eval()
    # With a longer cache, attention would be our kernels, and their reads of it would count.
    caches = [StaticCache(config, max_cache_len=1024) for _ in range(2)]
    prompt, token = torch.tensor([[1, 2, 3], [4, 0, 0]], device=DEVICE).split(1)

    def decode(cache):
        return model(token[:, :1], past_key_values=cache, use_cache=True).logits

    with torch.no_grad():
        for cache in caches:
            model(prompt, past_key_values=cache, use_cache=True)
        moved = bytes_moved(decode, caches[0])
        actual = compiled(decode)(caches[0])
        torch.testing.assert_close(actual, decode(caches[1]))
    ours, theirs = ([(x.keys, x.values) for x in cache.layers] for cache in caches)
    torch.testing.assert_close(ours, theirs)
    assert moved < ours[0][0].nbytes / 2
