"""Draws small torch programs that are full of views, in-place updates and aliasing.

A program grows by one statement at a time. Each candidate is tried in eager torch on the inputs
of every call, forward and backward, and is dropped if eager refuses it. All values are small
integers, so they are exact in every dtype and results can be compared without a tolerance.
"""

import random
from dataclasses import replace

import torch

from support.program_effects import differentiate, storage_of
from support.program_source import ProgramSource

LARGEST_VALUE = 1024  # float16 holds every integer up to twice this
MAX_ATTEMPTS = 200

# In these templates, `{new}` stands for the dtype and `grad` arguments of `numbers`.
MATRICES = [
    "numbers(m, n{new})",
    "numbers(m, n{new})",
    "numbers(n, m{new}).t()",
    "numbers(m + 2, n + 3{new})[1:-1, 2:-1]",
    "numbers(m, 2 * n{new})[:, ::2]",
    "numbers(m * n + 1{new})[1:].view(m, n)",
]
OTHER_INPUTS = [
    "numbers(n{new})",
    "numbers(m, 1{new})",
    "numbers(n, n{new})",
    "numbers(2, m, n{new})",
    "numbers({new})",
    "numbers(n{new}).expand(m, n)",
    "numbers(m, 1{new}).expand(m, n)",
]
# The shape of a tensor, and two views of it.
OVERLAPS = [
    ("m, n", "", ""),
    ("m, n", "", "[1]"),
    ("m + 1, n", "[:-1]", "[1:]"),
    ("m, n + 1", "[:, 1:]", "[:, :-1]"),
    ("2 * m, n", "[:m]", "[m:]"),
    ("m, 2 * n", "[:, ::2]", "[:, 1::2]"),
    ("n, n", "", ".t()"),
]

# In these, `{x}` is a tensor, `{d}` one of its dimensions, and `{y}` broadcasts to its shape.
VIEWS = [
    "{x}.transpose({d}, -1)",
    "{x}.transpose(0, {d})",
    "{x}.movedim({d}, 0)",
    "{x}.unsqueeze({d})",
    "{x}.squeeze({d})",
    "{x}.view(-1)",
    "{x}.reshape(-1)",
    "{x}.reshape({x}.size(-1), -1)",
    "{x}.unflatten({d}, (2, -1))",
    "{x}.diagonal()",
    "{x}.narrow({d}, 1, 2)",
    "{x}.chunk(2, {d})[1]",
    "{x}.expand(2, *{x}.shape)",
    "{x}.contiguous()",
    "{x}.detach()",
]
COMPUTATIONS = [
    "{x} + {y}",
    "{x} - {y}",
    "{x} * {y}",
    "{x} * {y}",
    "{x} * 1",
    "{x}.relu()",
    "{x}.abs() - 2",
    "torch.maximum({x}, {y})",
    "torch.where({x} > 0, {x}, {y})",
    "{x}.clone()",
    "{x}.flip({d})",
    "{x}.roll(1, {d})",
    "{x}.cumsum({d})",
    "{x}.sum({d})",
    "{x}.sum({d}, keepdim=True)",
    "{x} - {x}.amax({d}, keepdim=True)",
    "{x}.index_select({d}, index)",
    "torch.cat([{x}, {x} + {y}], {d})",
    "torch.zeros_like({x})",
    "{x}.double()",
]
UPDATES = [
    "{x}.add_({y})",
    "{x}.sub_({y}, alpha=2)",
    "{x}.mul_({y})",
    "{x}.copy_({y})",
    "{x}.copy_({y})",
    "{x}.mul_(2).add_({y})",
    "{x}.addcmul_({y}, {y})",
    "{x}.masked_fill_({y} > 0, 1)",
    "{x}.sub_({x}.amax({d}, keepdim=True))",
    "{x}.add_(1)",
    "{x}.relu_()",
    "{x}.clamp_(-2, 2)",
    "{x}.zero_()",
]
# `{at}` selects `index` along the dimension, and `{y}` has the shape of that selection.
INDEXED_UPDATES = [
    "{x}.index_copy_({d}, index, {y})",
    "{x}.index_copy_({d}, index, {y})",
    "{x}{at} = {y}",
    "{x}{at} += {y}",
    "{x}.index_put_((index - {x}.size(0),), {y})",
    "{x}.index_put_((index // 2,), {y}, accumulate=True)",
    "{x}.index_add_({d}, index // 2, {y})",
    "{x}.index_fill_({d}, index, 2)",
    "{x}[index, index] = 3",
]
FOREACH_UPDATES = [
    "torch._foreach_add_({xs}, {ys})",
    "torch._foreach_add_({xs}, {ys}, alpha=-2)",
    "torch._foreach_mul_({xs}, {ys})",
    "torch._foreach_copy_({xs}, {ys})",
    "torch._foreach_addcmul_({xs}, {ys}, {ys})",
    "torch._foreach_mul_({xs}, 2)",
    "torch._foreach_neg_({xs})",
    "torch._foreach_zero_({xs})",
]
# Two subscripts of one dimension that usually select equally many elements.
SUBSCRIPT_PAIRS = [("1:", ":-1"), (":2", "-2:"), ("0", "-1"), ("1", "2"), ("1::2", ":-1:2")]


class Unsuitable(Exception):
    """The statement that is being drawn cannot be completed."""


def generate(seed):
    return _Generator(seed).grow()


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.has_backward = self.chance(0.35)
        self.overlaps_late = False
        self.source = self.draw_inputs(seed)
        self.make_inputs = self.source.load()["make_inputs"]
        self.calls = self.run(())
        """For each call, the value of each variable after the statements so far."""
        self.names = list(self.source.inputs)
        self.read_only = {name for name in self.names if self.repeats_elements(name)}

    def chance(self, probability):
        return self.random.random() < probability

    # Inputs

    def draw_inputs(self, seed):
        choice = self.random.choice
        has_overlap = self.chance(0.3)
        is_dynamic = self.chance(0.25)
        # A compiled function must also notice inputs that overlap only in a later call.
        self.overlaps_late = has_overlap and self.chance(0.5)

        setup, values = [], []
        if has_overlap:
            shape, first, second = choice(OVERLAPS)
            setup += [f"whole = numbers({shape})", "other = whole if is_shared else whole.clone()"]
            values += [f"whole{first}", f"other{second}"]
        templates = [choice(MATRICES)]
        templates += self.random.choices(MATRICES + OTHER_INPUTS, k=self.random.randint(1, 2))
        for place, template in enumerate(templates):
            values.append(self.draw_input(template, self.has_backward and place == 0))
        inputs = [f"x{i}" for i in range(len(values))]
        setup += [f"{name} = {value}" for name, value in zip(inputs, values)]

        sizes = self.draw_sizes()
        later_sizes = self.draw_sizes() if is_dynamic else sizes
        calls = (*sizes, not self.overlaps_late), (*later_sizes, True)
        return ProgramSource(seed, calls, is_dynamic, tuple(setup), tuple(inputs))

    def draw_input(self, template, needs_gradient):
        if needs_gradient or (self.has_backward and self.chance(0.3)):
            # Eager lets a program update a copy of a leaf, but not the leaf itself.
            text = template.format(new=", grad=True") + (".clone()" if self.chance(0.3) else "")
        elif not self.has_backward and self.chance(0.2):
            dtype = self.random.choice(["float16", "float64", "int64"])
            text = template.format(new=f", dtype=torch.{dtype}")
        else:
            text = template.format(new="")
        return text.replace("(, ", "(")

    def draw_sizes(self):
        if self.chance(0.1):  # enough for several blocks, which can race
            return self.random.choice([(37, 64), (48, 33), (5, 300)])
        return tuple(self.random.sample([3, 4, 5, 6, 8, 16], 2))

    # Growth

    def grow(self):
        kinds = {
            self.view: 4,
            self.computation: 4,
            self.product: 1.5,
            self.update: 3,
            self.slice_update: 3,
            self.indexed_update: 2.5,
            self.foreach_update: 1.5,
        }
        length = self.random.randint(3, 8)
        for _ in range(MAX_ATTEMPTS):
            (kind,) = self.random.choices(list(kinds), list(kinds.values()))
            try:
                kind()
            except Unsuitable:
                continue
            if len(self.source.body) == length:
                break
        # The last value is returned, and some of the others. Those may be inputs, or repeat.
        results = self.names[-1:] + self.random.choices(self.names, k=self.random.randint(0, 3))
        return replace(self.source, results=tuple(results))

    def run(self, body):
        calls = []
        for call in self.source.calls:
            inputs, leaves = self.make_inputs(*call, "cpu")
            values = dict(zip([*self.source.inputs, "index"], inputs))
            try:
                exec("\n".join(body), {"torch": torch}, values)
                differentiate(values.values(), leaves)
            except (RuntimeError, IndexError, ValueError) as error:
                raise Unsuitable from error
            for value in values.values():
                if value.numel() == 0 or value.ndim > 4 or value.abs().max() > LARGEST_VALUE:
                    raise Unsuitable
            calls.append(values)
        return calls

    def append(self, statement):
        body = (*self.source.body, statement)
        self.calls = self.run(body)
        self.source = replace(self.source, body=body)

    def define(self, expression):
        name = f"t{len(self.source.body)}"
        self.append(f"{name} = {expression}")
        self.names.append(name)
        return name

    def write(self, statement, targets):
        self.append(statement)
        if self.overlaps_late:
            # torch traces the inputs as separate, so it defines no order between a write to one
            # and a later use of the other.
            for target in targets:
                self.names = [name for name in self.names if not self.meets_late(name, target)]

    # Statements

    def view(self):
        x = self.pick(self.names)
        d = self.dimension(x)
        if self.chance(0.4):
            subscript = self.random.choice(self.random.choice(SUBSCRIPT_PAIRS))
            name = self.define(f"{x}{_along(d, subscript)}")
        else:
            name = self.define(self.random.choice(VIEWS).format(x=x, d=d))
        # A write through a detached view would change a value behind autograd's back.
        is_detached = self.calls[0][x].requires_grad and not self.calls[0][name].requires_grad
        is_view_of_read_only = x in self.read_only and self.shares_storage(name, x)
        if is_detached or is_view_of_read_only or self.repeats_elements(name):
            self.read_only.add(name)

    def computation(self):
        x = self.pick(self.names)
        template = self.random.choice(COMPUTATIONS)
        self.define(template.format(x=x, y=self.operand(x), d=self.dimension(x)))

    def product(self):
        # A GPU multiplies no integer matrices.
        floats = [x for x in self.names if self.calls[0][x].is_floating_point()]
        x, y = self.pick(floats), self.pick(floats)
        if min(self.calls[0][x].ndim, self.calls[0][y].ndim) == 0:
            raise Unsuitable
        form = self.random.choice(["{} @ {}", "{} @ {}.mT", "{}.mT @ {}"])
        self.define(form.format(x, y))

    def update(self):
        x = self.target()
        y = self.safe_to_read(self.operand(x), [x])
        self.write(self.random.choice(UPDATES).format(x=x, y=y, d=self.dimension(x)), [x])

    def slice_update(self):
        x = self.target()
        d = self.dimension(x)
        here, there = self.random.sample(self.random.choice(SUBSCRIPT_PAIRS), 2)
        part = f"{x}{_along(d, here)}"
        if self.chance(0.7):
            y = f"{self.operand(x, is_exact=True)}{_along(d, there)}"
        else:
            y = self.operand(part)
        operator = self.random.choice(["=", "=", "+=", "*="])
        self.write(f"{part} {operator} {self.safe_to_read(y, [part])}", [x])

    def indexed_update(self):
        x = self.target()
        template = self.random.choice(INDEXED_UPDATES)
        d = 0 if "index_put_" in template else self.dimension(x)
        part = _along(d, self.random.choice([":2", "-2:", "index"]))
        y = self.safe_to_read(f"{self.operand(x, is_exact=True)}{part}", [x])
        self.write(template.format(x=x, y=y, d=d, at=_along(d, "index")), [x])

    def foreach_update(self):
        xs = []
        for x in (self.target() for _ in range(4)):
            if not any(self.overlap(x, other) or self.meets_late(x, other) for other in xs):
                xs.append(x)
        ys = [self.safe_to_read(self.operand(x, is_exact=True), xs) for x in xs]
        lists = {"xs": f"[{', '.join(xs)}]", "ys": f"[{', '.join(ys)}]"}
        self.write(self.random.choice(FOREACH_UPDATES).format(**lists), xs)

    # Operands

    def pick(self, names):
        """Recent values are likelier, which makes chains such as views of views."""
        if not names:
            raise Unsuitable
        return self.random.choices(names, weights=range(2, len(names) + 2))[0]

    def target(self):
        return self.pick([name for name in self.names if name not in self.read_only])

    def dimension(self, x):
        return self.random.randrange(max(1, self.calls[0][x].ndim))

    def operand(self, x, is_exact=False):
        """An expression that has the shape of `x`, or else broadcasts to it."""
        shapes = [value.shape for value in self.values(x)]

        def fits(own, wanted):
            if is_exact or len(own) > len(wanted):
                return own == wanted
            return all(a in (1, b) for a, b in zip(reversed(own), reversed(wanted)))

        matrices = [name for name in self.names if self.calls[0][name].ndim >= 2]
        candidates = [f"{name}.mT" for name in matrices] + self.names
        return self.pick(
            [y for y in candidates if all(map(fits, [v.shape for v in self.values(y)], shapes))]
        )

    def safe_to_read(self, y, targets):
        """Eager's result is undefined if an op reads what it writes, so `y` may need a copy."""
        if any(self.overlap(y, x) or self.meets_late(y, x) for x in targets) or self.chance(0.3):
            return self.random.choice(["{}.clone()", "({} * 2)", "({} + 1)"]).format(y)
        return y

    # Facts about expressions

    def values(self, expression):
        try:
            return [eval(expression, {"torch": torch}, values) for values in self.calls]
        except (RuntimeError, IndexError) as error:
            raise Unsuitable from error

    def sharing(self, x, y):
        return [storage_of(a) == storage_of(b) for a, b in zip(self.values(x), self.values(y))]

    def shares_storage(self, x, y):
        return any(self.sharing(x, y))

    def meets_late(self, x, y):
        """Whether two expressions share their storage in the second call only."""
        return self.sharing(x, y) == [False, True]

    def overlap(self, x, y):
        return any(
            storage_of(a) == storage_of(b) and _addresses(a) & _addresses(b)
            for a, b in zip(self.values(x), self.values(y))
        )

    def repeats_elements(self, x):
        return any(len(_addresses(value)) < value.numel() for value in self.values(x))


def _along(dimension, subscript):
    return f"[{':, ' * dimension}{subscript}]"


def _addresses(tensor):
    positions = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    covered = positions.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return set(covered.flatten().tolist())
