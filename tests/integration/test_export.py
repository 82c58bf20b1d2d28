"""`fuser.export`, and the model that `fuser.load` makes of its file."""

import copy
import subprocess
import sys
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import fuser
from fuser.frontend.exporting.coverage import require_declared_ranges
from fuser.frontend.exporting.tracing import Traced
from fuser.runtime.compile.plan import Launch, LibraryCall
from fuser.runtime.program import clear_caches

pytestmark = pytest.mark.slow
Pair = namedtuple("Pair", ["low", "high"])


@dataclass
class Scores:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


torch.export.register_dataclass(Scores)


@torch.library.custom_op("exported::add_twice", mutates_args=["total"])
def add_twice(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x, alpha=2)


class Decoder(nn.Module):
    """It has tied weights, and two caches that are views of one tensor."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
        self.norm = nn.LayerNorm(16)
        self.head.weight = self.table.weight
        caches = torch.zeros(2, 12, 16, device=DEVICE)
        self.register_buffer("keys", caches[0])
        self.register_buffer("values", caches[1], persistent=False)
        self.to(DEVICE)

    def forward(self, ids, positions):
        x = self.norm(self.table(ids))
        self.keys[positions], self.values[positions] = x.sin(), x.cos()
        return self.head((x @ self.keys.T).softmax(-1) @ self.values)


@pytest.fixture
def exported(tmp_path):
    def export_and_load(model, *args, custom_ops=(), **keywords):
        fuser.export(model, args, tmp_path / "model.fuser", **keywords)
        clear_caches()
        return fuser.load(tmp_path / "model.fuser", custom_ops=custom_ops)

    return export_and_load


@contextmanager
def no_compiles():
    def counts():
        stats = fuser.stats()
        return stats.compiles, stats.kernel_compiles, stats.disk_hits

    before = counts()
    yield
    assert counts() == before


@torch.no_grad()
def assert_same(loaded, model, *args, **kwargs):
    with no_compiles():
        actual = loaded(*args, **kwargs)
    torch.testing.assert_close(actual, model(*args, **kwargs), rtol=1e-4, atol=1e-4)


def indices(*values):
    return torch.tensor(values, device=DEVICE)


def test_the_first_example_of_the_manual(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.split("```")[1].removeprefix("python"), names := {})
    with pytest.raises(RuntimeError) as error:
        names["loaded"](randn(9, 16))
    assert f"InputError: {error.value}" in page


def test_a_decoder_keeps_its_caches_between_calls(exported):
    model, length = Decoder(), Dim("length", min=1, max=6)
    before = copy.deepcopy(model.state_dict())
    shapes = {"ids": [length], "positions": [length]}
    loaded = exported(model, indices(1, 2), indices(0, 1), dynamic_shapes=shapes)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    assert_same(loaded, model, indices(4, 9, 7), indices(0, 1, 2))
    for position in (3, 4):
        assert_same(loaded, model, indices(position + 20), indices(position))
    weights = loaded.weights
    torch.testing.assert_close([weights["keys"], weights["values"]], [model.keys, model.values])
    assert weights["head.weight"] is weights["table.weight"]
    assert weights["keys"].untyped_storage() is weights["values"].untyped_storage()

    for cache in (weights["keys"], model.keys):
        cache.zero_()
    assert_same(loaded, model, indices(5), indices(0))


def test_a_new_process_needs_neither_dynamo_nor_the_passes(tmp_path):
    def model(x):
        (_, x) = torch.while_loop(
            lambda i, x: i < 2, lambda i, x: (i + 1, x.sin()), (indices(0)[0], x)
        )
        return torch.cond(x.sum() > 0, torch.exp, torch.cos, (F.gelu(x @ weight),))

    weight, x = randn(8, 8), randn(4, 8)
    fuser.export(model, (x,), tmp_path / "model.fuser")
    torch.save((x, model(x)), tmp_path / "example.pt")
    script = """if True:
        import sys, torch, fuser
        x, expected = torch.load("example.pt")
        actual = fuser.load("model.fuser")(x)
        assert torch.allclose(actual, expected, atol=1e-4)
        assert fuser.stats().compiles == fuser.stats().kernel_compiles == 0
        print([name for name in ("torch._dynamo", "fuser.passes.pipeline") if name in sys.modules])
    """
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[]\n"


def test_a_function_may_write_to_the_tensors_that_it_closes_over(exported):
    memory = randn(4000)
    total, gain = memory[3001:3009], memory[3011:3027:2]

    def model(x):
        total.add_(x * gain + torch.tensor([1.0], device=DEVICE))
        return total * 2

    before = memory.clone()
    loaded = exported(model, randn(8))
    assert torch.equal(memory, before)
    for _ in range(2):
        assert_same(loaded, model, randn(8))
    assert max(each.untyped_storage().nbytes() for each in loaded.weights.values()) < 200


def test_every_size_in_the_ranges_has_a_plan(exported):
    def model(x):
        return x.softmax(-1), x.sum(0)

    shapes = [[Dim("rows", min=1, max=3), Dim("columns", max=35)]]
    loaded = exported(model, randn(2, 16), dynamic_shapes=shapes)
    for rows in (1, 2, 3):
        for columns in range(36):
            assert_same(loaded, model, randn(rows, columns))
    with pytest.raises(RuntimeError, match=r"args\[0\].shape\[1\] is 36, but .* for 0 to 35"):
        loaded(randn(2, 36))


def test_derived_sizes_and_integers(exported):
    def model(x, y, count):
        return x.view(-1, 4).sum(1) + y[1:], torch.arange(count, device=DEVICE) * 2, count + 1

    n = Dim("n", min=2, max=8)
    shapes = [4 * n], [n + 1], Dim.DYNAMIC(min=2, max=6)
    loaded = exported(model, randn(12), randn(4), 5, dynamic_shapes=shapes)
    assert_same(loaded, model, randn(32), randn(9), 2)
    with pytest.raises(RuntimeError, match=r"is 13, but .* for 8 to 32 in steps of 4"):
        loaded(randn(13), randn(4), 5)
    with pytest.raises(RuntimeError, match=r"is 5, but must be 4, since args\[0\].shape\[0\] is"):
        loaded(randn(12), randn(5), 5)
    with pytest.raises(RuntimeError, match=r"args\[2\] is 7, but .* for 2 to 6"):
        loaded(randn(12), randn(4), 7)


def test_a_branch_on_a_size_is_checked_at_each_call(exported):
    def model(x):
        return x * 2 if x.shape[0] % 3 else x + 1

    loaded = exported(model, randn(4), dynamic_shapes=[[Dim.DYNAMIC(max=8)]])
    assert_same(loaded, model, randn(7))
    with pytest.raises(RuntimeError, match=r"is 6, but the model was traced for .*x.shape\[0\]"):
        loaded(randn(6))


def test_a_model_fuses_as_it_does_under_torch_compile(exported):
    def model(x):
        y = (x * 2).float()
        return (y * y.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype) + 1

    x = randn(4, 32, dtype=torch.bfloat16)
    loaded = exported(model, x)
    torch.testing.assert_close(loaded(x), model(x), rtol=0.02, atol=0.02)
    (bound,) = loaded._graphs[-1]._bound.values()
    work = [type(step) for step in bound.plan.steps if isinstance(step, Launch | LibraryCall)]
    assert work == [Launch]


def test_a_later_assumption_must_hold_in_the_whole_range():
    symbols = Traced(lambda x: x + 1, (randn(4),), {}, [[Dim("n", min=2, max=9)]]).symbols
    (size,) = symbols.examples
    assert size * size != 50  # each of these becomes a guard, as one in a decomposition would
    require_declared_ranges(symbols)
    assert size % 7 != 0
    with pytest.raises(ValueError, match=r"which rules out x.shape\[0\] = 7"):
        require_declared_ranges(symbols)


def test_a_scan_reads_rows_that_are_not_aligned(exported):
    def model(xs):
        return scan(lambda total, x: (total + x, (total * x).sin()), torch.ones_like(xs[0]), xs)

    loaded, xs = exported(model, randn(3, 5)), randn(3, 5)
    totals = torch.cat([torch.ones_like(xs[:1]), xs]).cumsum(0)
    with no_compiles():
        torch.testing.assert_close(loaded(xs), (totals[-1], (totals[:-1] * xs).sin()))


def test_a_range_needs_a_maximum(exported):
    with pytest.raises(ValueError, match=r"x.shape\[0\] is dynamic but has no max"):
        exported(lambda x: x + 1, randn(4), dynamic_shapes=[[Dim("n")]])


def test_structured_arguments_and_results(exported):
    def model(batch, scores, *, scale, mask):
        low, high = batch["pair"]
        total = (low + high * batch["rest"][0]) * scale + scores.logits
        return {"pair": Pair(total, None), 3: [Scores(-total), "text", 2.5], "max": total.max(0)}

    x = randn(4)  # the examples share memory, and later arguments do not
    keywords = {"scale": 0.5, "mask": None}
    loaded = exported(model, {"pair": Pair(x, x), "rest": [x]}, Scores(x), kwargs=keywords)
    args = {"rest": [randn(4)], "pair": (randn(4), randn(4))}, Scores(randn(4))
    actual, expected = loaded(*args, mask=None, scale=0.5), model(*args, **keywords)
    torch.testing.assert_close(actual["pair"].low, expected["pair"].low)
    torch.testing.assert_close(actual[3][0].logits, expected[3][0].logits)
    assert actual["max"].indices == expected["max"].indices
    assert (actual["pair"].high, actual[3][0].loss, actual[3][1:]) == (None, None, ["text", 2.5])

    with pytest.raises(RuntimeError, match=r"kwargs\['scale'\]: expected 0.5, as when"):
        loaded(*args, mask=None, scale=2.0)
    with pytest.raises(RuntimeError, match=r"args\[0\]: expected the keys \['pair', 'rest'\]"):
        loaded({}, args[1], **keywords)


def test_arguments_in_other_layouts_are_read_and_updated(exported):
    def model(x, y):
        return x.mul_(y).sum(0)

    loaded = exported(model, randn(4, 6), randn(4, 6))
    for x in (randn(4, 6), randn(6, 4).T, randn(25)[1:].view(4, 6)):
        y, expected, version = randn(6).expand(4, 6), x.clone(), x._version
        with no_compiles():
            torch.testing.assert_close((loaded(x, y), x), (model(expected, y), expected))
        assert x._version > version
    x = randn(4, 6)
    for y in (x, x.view(6, 4).T):
        with pytest.raises(RuntimeError, match="an input that is updated overlaps another"):
            loaded(x, y)


def test_the_callers_modes_change_nothing(exported):
    model, x = nn.Linear(8, 8).to(DEVICE), randn(4, 8)
    with torch.inference_mode():
        loaded = exported(model, x)
    with torch.autocast(DEVICE):
        result = loaded(x.requires_grad_())
    torch.testing.assert_close(result, model(x))
    assert not result.requires_grad


def test_bodies_of_control_flow_have_plans_for_all_sizes(exported):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.softmax(0) * gain, lambda x: x * 3, (x + 1,))

    gain = randn(3)
    loaded = exported(model, randn(4, 3), dynamic_shapes=[{0: Dim("n", min=2, max=12)}])
    for rows in (2, 4, 11):
        assert_same(loaded, model, randn(rows, 3).abs())
        assert_same(loaded, model, -2 - randn(rows, 3).abs())


def test_a_bounded_size_that_depends_on_data_has_plans(exported):
    def model(x):
        return x[x > 0].exp() * 2

    loaded = exported(model, randn(10))
    for count in (0, 1, 5, 10):
        assert_same(loaded, model, count - torch.arange(10.0, device=DEVICE))


def test_an_unbounded_size_is_compiled_when_it_is_known(exported):
    def model(count):
        return torch.arange(count.item(), device=DEVICE).sin() * 2

    with pytest.warns(UserWarning, match="will compile that part when it first runs"):
        loaded = exported(model, indices(3))
    torch.testing.assert_close(loaded(indices(9)), model(indices(9)))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its tracing drops these checks")
def test_ops_that_check_their_data_still_do(exported):
    loaded = exported(lambda x: torch.linalg.inv(x) * 2, randn(3, 3))
    assert_same(loaded, lambda x: torch.linalg.inv(x) * 2, torch.eye(3, device=DEVICE) + 1)
    with pytest.raises(torch.linalg.LinAlgError):
        loaded(torch.zeros(3, 3, device=DEVICE))


def test_random_numbers_follow_the_seed(exported):
    loaded, x = exported(lambda x: x + torch.rand_like(x), randn(64)), randn(64)
    torch.manual_seed(1)
    first, second = loaded(x), loaded(x)
    torch.manual_seed(1)
    assert torch.equal(loaded(x), first) and not torch.equal(first, second)


def test_a_custom_op_needs_permission(exported, tmp_path):
    def model(x):
        total = x.sin()
        add_twice(total, x)
        return total * 3

    assert_same(exported(model, randn(8), custom_ops=["exported::add_twice"]), model, randn(8))
    with pytest.raises(ValueError, match=r"pass custom_ops=\['exported::add_twice'\]"):
        fuser.load(tmp_path / "model.fuser")


def test_a_buffer_may_be_assigned(exported):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", randn(4))

        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    model = Counter()
    loaded = exported(model, randn(4))
    for _ in range(2):
        assert_same(loaded, model, randn(4))


@pytest.mark.parametrize(
    "model, message",
    [
        (lambda x: x.t_() * 2, "changes the sizes or strides"),
        (lambda x: (torch.ops.aten._print("text"), x + 1)[1], "calls aten._print"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, model, message):
    (path := tmp_path / "model.fuser").write_text("old")
    with pytest.raises(ValueError, match=message):
        fuser.export(model, (randn(2, 3),), path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_model_from_transformers(exported):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 40}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    if DEVICE == "cuda":  # torch.export cannot prove a guard on the padding of SDPA's mask
        config._attn_implementation = "eager"
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    shapes = {"input_ids": {1: Dim("length", min=2, max=12)}, "use_cache": None}
    keywords = {"input_ids": indices([1, 2, 3, 4]), "use_cache": False}
    loaded = exported(model, kwargs=keywords, dynamic_shapes=shapes)
    for length in (4, 9):
        keywords["input_ids"] = indices([*range(length)])
        with no_compiles():
            torch.testing.assert_close(loaded(**keywords).logits, model(**keywords).logits)
