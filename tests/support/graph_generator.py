"""Seeded random graphs.

A graph is made for two runs at once, each with its own sizes and layouts. A step is kept if torch
accepts it in both. The data are small whole numbers, so any order of summation gives equal bits.
"""

import math
import random
from dataclasses import dataclass, field

import torch

from support.graph_ops import DATA_TYPES, OnTorch, common_dtype

RUNS = range(2)
MAX_ELEMENTS = 12_000
_MAX_STORAGE = 1 << 24  # an empty tensor has no elements, but its strides can span any amount
MAX_RANK = 5
EXACT_SUM = 2**24
INEXACT_STEPS = ("softmax", "standardize")

_SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 17, 24, 32, 33, 64, 130, 256, 1031, 2048]
_DTYPES = [*DATA_TYPES, torch.float32, torch.float32, torch.float32, torch.bfloat16]


@dataclass(frozen=True)
class Placement:
    """The arguments of `as_strided`."""

    shape: tuple
    strides: tuple
    offset: int

    @property
    def end(self):
        return self.offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(self.shape, self.strides))


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    declared: list
    contiguous: bool
    storage: int
    placements: list


@dataclass(frozen=True)
class Step:
    name: str
    operands: tuple
    options: dict


@dataclass
class Graph:
    nodes: dict = field(default_factory=dict)
    """Inputs and steps, by the number of the value that they define."""
    storages: list = field(default_factory=list)
    """Each is a flat tensor for each run. Inputs that share one overlap."""
    outputs: list = field(default_factory=list)
    updates: dict = field(default_factory=dict)

    @property
    def inputs(self):
        return {number: node for number, node in self.nodes.items() if isinstance(node, Input)}

    def apply(self, steps, inputs):
        """Every value, under one meaning of the steps."""
        values = dict(zip(self.inputs, inputs))
        for number, node in self.nodes.items():
            if isinstance(node, Step):
                operands = (values[operand] for operand in node.operands)
                values[number] = getattr(steps, node.name)(*operands, **node.options)
        return values

    def tensors(self, run, device):
        """Fresh storages, and the inputs that lie in them."""
        storages = [storage[run].to(device, copy=True) for storage in self.storages]
        places = [(node.storage, node.placements[run]) for node in self.inputs.values()]
        return storages, [storages[s].as_strided(p.shape, p.strides, p.offset) for s, p in places]

    def __str__(self):
        lines = []
        for number, node in self.nodes.items():
            if isinstance(node, Input):
                places = " then ".join(str(tuple(vars(p).values())) for p in node.placements)
                text = f"input {node.dtype} {node.declared} in storage {node.storage} at {places}"
            else:
                arguments = [f"v{operand}" for operand in node.operands]
                arguments += [f"{key}={value!r}" for key, value in node.options.items()]
                text = f"{node.name}({', '.join(arguments)})"
            lines.append(f"v{number} = {text}")
        lines += [f"v{target} <- v{value}" for target, value in self.updates.items()]
        return "\n".join([*lines, f"return {', '.join(f'v{n}' for n in self.outputs)}"])


class _Unfit(Exception):
    """The step that was drawn does not apply."""


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.data = torch.Generator().manual_seed(seed)
        self.graph = Graph()
        self.values = {}
        self.inexact = set()
        # A second run much like the first tries the first plan's guards.
        self.is_alike = self.chance(0.5)
        self.zero_chance = self.pick([0, 0, 0, 0.15])
        self.has_specials = self.chance(0.15)
        self.is_static = self.chance(0.2)
        # The other seeds keep the graphs with which some of them found faults.
        self.window_weight = 3 * (seed % 5 in (1, 2))
        self.scatter_weight = 3 * (seed % 5 == 4)
        self.sizes = [self.new_size() for _ in range(4)]

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, items):
        if not (items := list(items)):
            raise _Unfit
        return self.random.choice(items)

    def new_size(self):
        first, second = (0 if self.chance(self.zero_chance) else self.pick(_SIZES) for _ in RUNS)
        if self.is_alike:
            second = self.pick([first, first, first + 1, first + 8, 2 * first])
        return first, first if self.is_static else second

    def shape(self, value):
        """For each dimension, its size in each run."""
        return list(zip(*(tensor.shape for tensor in self.values[value])))

    def dtype(self, value):
        return self.values[value][0].dtype

    def rank(self, value):
        return self.values[value][0].ndim

    def dim(self, value):
        return self.pick(range(self.rank(value)))

    def dims(self, value):
        count = self.pick([1, 1, 1, 2, 2, MAX_RANK])
        return sorted({self.dim(value) for _ in range(count)})

    def order(self, value):
        return self.random.sample(range(self.rank(value)), self.rank(value))

    def operand(self, fits=lambda value: True):
        """Mostly a recent value, so that graphs are deep."""
        values = [value for value in self.values if value not in self.inexact and fits(value)]
        return self.pick(values[-3:] if self.chance(0.7) else values)

    def placement(self, shape, layout_seed):
        layout = random.Random(layout_seed)
        order = list(range(len(shape)))
        if layout.random() < 0.3:
            layout.shuffle(order)
        strides, step = [0] * len(shape), layout.choice([1] * 9 + [2])
        for dim in reversed(order):
            if layout.random() < 0.95:
                strides[dim] = step
                step = step * max(shape[dim], 1) + layout.choice([0] * 12 + [1, 3, 8])
        return Placement(shape, tuple(strides), layout.choice([0, 0, 0, 0, 1, 3, 4, 8]))

    def storage(self, dtype, length, below):
        low, high = (0, max(below, 1)) if below is not None else (-4, 5)
        numbers = torch.randint(low, high, [length + 8], generator=self.data).to(dtype)
        if self.has_specials and dtype.is_floating_point:
            for special in (math.nan, math.inf, -math.inf):
                numbers[self.random.randrange(len(numbers))] = special
        return numbers

    def input(self, shape, dtype=None, below=None):
        """With `below`, the elements are indices under that size."""
        shapes = [tuple(size[run] for size in shape) for run in RUNS]
        if max(map(math.prod, shapes)) > MAX_ELEMENTS:
            raise _Unfit
        seeds = [self.random.random() for _ in RUNS]
        if self.is_alike and self.chance(0.8):
            seeds[1] = seeds[0]
        placements = [self.placement(*pair) for pair in zip(shapes, seeds)]
        if max(place.end for place in placements) > _MAX_STORAGE:
            raise _Unfit
        storages = self.graph.storages
        roomy = [
            number
            for number, storage in enumerate(storages)
            if all(place.end <= len(flat) for place, flat in zip(placements, storage))
        ]
        if roomy and below is None and self.chance(0.25):
            storage = self.pick(roomy)
        else:
            storage, dtype = len(storages), dtype or self.pick(_DTYPES)
            limits = below or [None] * len(RUNS)
            storages.append([self.storage(dtype, p.end, n) for p, n in zip(placements, limits)])
        tensors = [
            flat.as_strided(place.shape, place.strides, place.offset)
            for flat, place in zip(storages[storage], placements)
        ]
        declared = [a if a == b and (a == 1 or self.is_static) else -1 for a, b in shape]
        contiguous = all(tensor.is_contiguous() and tensor.numel() for tensor in tensors)
        return self.add(Input(tensors[0].dtype, declared, contiguous, storage, placements), tensors)

    def add(self, node, tensors):
        number = len(self.values)
        self.graph.nodes[number], self.values[number] = node, tensors
        return number

    def step(self, name, /, *operands, **options):
        try:
            function = getattr(OnTorch(), name)
            tensors = [
                function(*(self.values[v][run] for v in operands), **options) for run in RUNS
            ]
        except (RuntimeError, IndexError):
            raise _Unfit from None
        for tensor in tensors:
            if tensor.numel() > MAX_ELEMENTS or tensor.ndim > MAX_RANK:
                raise _Unfit
            if tensor.double().nan_to_num(0, 0, 0).abs().sum() >= EXACT_SUM:
                raise _Unfit
        number = self.add(Step(name, operands, options), tensors)
        if name in INEXACT_STEPS:
            self.inexact.add(number)
        return number

    def fill(self, value):
        specials = [-math.inf, math.nan] if self.dtype(value).is_floating_point else []
        return self.pick([0, 0, 0, 1, -3, *specials[: 1 + self.has_specials]])

    def partner(self, x, skip=None):
        """A value with the shape of `x`, but for dimension `skip`."""
        shape = self.shape(x)

        def fits(value):
            sizes = enumerate(zip(self.shape(value), shape))
            return self.rank(value) == len(shape) and all(
                a == b or d == skip for d, (a, b) in sizes
            )

        way = self.random.random()
        if way < 0.55:
            return self.pick(v for v in self.values if v not in self.inexact and fits(v))
        if way < 0.7 and shape:
            other = self.operand(lambda value: self.rank(value) == len(shape))
            return self.step("fit", other, x, skip=skip, fill=self.fill(other))
        if skip is not None:
            shape[skip] = self.pick(self.sizes)
        elif self.chance(0.5):
            shape = [(1, 1) if self.chance(0.4) else size for size in shape]
        return self.input(shape)

    def draw_pointwise(self, x):
        dtype = common_dtype(self.dtype(x))
        way = self.random.random()
        if way < 0.2:
            self.step("unary", x, name=self.pick(["neg", "abs", "relu", "sign"]), dtype=dtype)
        elif way < 0.4:
            name, number = self.pick(["add", "mul", "sub", "maximum"]), self.pick([0, 1, 2, -1])
            self.step("with_number", x, name=name, number=number, dtype=dtype)
        else:
            y = self.partner(x)
            dtype = common_dtype(dtype, self.dtype(y))
            if way < 0.5:
                self.step("select", self.partner(x), x, y, dtype=dtype)
            else:
                name = self.pick(["add", "add", "sub", "mul", "mul", "maximum", "minimum", "lt"])
                self.step("binary", *self.random.sample([x, y], 2), name=name, dtype=dtype)

    def draw_cast(self, x):
        self.step("cast", x, dtype=self.pick(_DTYPES))

    def draw_reshape(self, x):
        way = self.random.random()
        if way < 0.3:
            self.step("merge", x, dim=self.pick(range(self.rank(x) - 1)), infer=self.chance(0.5))
        elif way < 0.6:
            dim = self.dim(x)
            factor = self.pick(
                f for f in (2, 3, 4, 8) if not any(n % f for n in self.shape(x)[dim])
            )
            self.step("split", x, dim=dim, factor=factor, is_inner=self.chance(0.5))
        elif way < 0.7:
            self.step("reshuffle", x, order=self.order(x))
        elif way < 0.9:
            counts = [tensor.numel() for tensor in self.values[x]]
            like = self.operand(lambda value: [t.numel() for t in self.values[value]] == counts)
            self.step("reshape_like", x, like)
        else:
            self.step("unsqueeze", x, position=self.random.randint(0, self.rank(x)))

    def draw_permute(self, x):
        self.step("permute", x, order=self.order(x))

    def draw_stretch(self, x):
        like, position = self.operand(), self.random.randint(0, self.rank(x))
        self.step("stretch", x, like, position=position, dim=self.dim(like))

    def draw_slice(self, x):
        start = self.pick([0, 0, 1, 1, 2, 4, -2, "half"])
        end = self.pick(["end", "end", "end", "half", -1, 1, 4, 8])
        step = self.pick([1, 1, 1, 2, 3])
        self.step("narrow", x, dim=self.dim(x), start=start, end=end, step=step)

    def draw_pad(self, x):
        widths = [self.pick([0, 0, 0, 1, 1, 2, 4, -1]) for _ in range(2 + 2 * self.dim(x))]
        self.step("pad", x, widths=widths, fill=self.fill(x))

    def draw_window(self, x):
        step, divisor = self.pick([1, 1, 2, 3, -1, 0]), self.pick([1, 1, 2, 3])
        taps, start = self.pick([[], [], [2], [3]]), self.pick([0, -1, -3, 1, 5])
        self.step("slide", x, dim=self.dim(x), taps=taps, step=step, start=start, divisor=divisor)

    def draw_cat(self, x):
        dim = self.dim(x)
        if self.chance(0.25):
            self.step(
                "rejoin", x, dim=dim, cut=self.pick([1, 2, -1, "half"]), swap=self.chance(0.5)
            )
        else:
            parts = [x, *(self.partner(x, dim) for _ in range(self.pick([0, 1, 1, 1, 1, 2, 3])))]
            self.step("cat", *self.random.sample(parts, len(parts)), dim=dim)

    def draw_gather(self, x):
        dim, shape = self.dim(x), self.shape(x)
        if self.chance(0.4):
            self.step("gather_wrapped", x, self.partner(x, dim), dim=dim)
        else:
            below, shape[dim] = shape[dim], self.pick(self.sizes)
            index = self.input(shape, self.pick([torch.int64, torch.int32]), below)
            self.step("gather", x, index, dim=dim)

    def draw_scatter(self, x):
        dim = self.dim(x)
        update = self.partner(x, dim)
        shape, dtype = self.shape(update), common_dtype(self.dtype(x), self.dtype(update))
        if self.chance(0.3):
            index = self.partner(update)
        else:
            below = self.pick([self.shape(x)[dim], (2, 2)])
            index = self.input(self.pick([shape, shape[dim : dim + 1]]), torch.int64, below)
        name = self.pick(["sum", "sum", "max", "min"])
        self.step("scatter_wrapped", x, index, update, dim=dim, name=name, dtype=dtype)

    def draw_reduction(self, x):
        name, dims = self.pick(["sum", "sum", "max", "min"]), self.dims(x)
        dtype, way = common_dtype(self.dtype(x)), self.random.random()
        if way < 0.6:
            self.step("reduce", x, name=name, dims=dims, keepdim=self.chance(0.4), dtype=dtype)
        elif way < 0.85:
            self.step("center", x, name=name, dims=dims, dtype=dtype)
        elif all(t.double().nan_to_num(0, 0, 0).abs().le(64).all() for t in self.values[x]):
            self.step(self.pick(INEXACT_STEPS), x, dims=dims)

    def draw_scan(self, x):
        name = self.pick(["cumsum", "cumsum", "cummax", "cummin"])
        self.step("scan", x, name=name, dim=self.dim(x), dtype=common_dtype(self.dtype(x)))

    def draw_selection(self, x):
        dim, flag, way = self.dim(x), self.chance(0.5), self.random.random()
        if way < 0.3:
            self.step("locate", x, name=self.pick(["argmax", "argmin"]), dim=dim, keepdim=flag)
        elif way < 0.6:
            self.step("sort", x, dim=dim, descending=flag, result=self.pick([0, 1]))
        else:
            self.step("top", x, k=self.pick([0, 1, 2, 2, 3, 4, 8]), dim=dim, largest=flag)

    def draw_matmul(self, x):
        if self.rank(x) >= 2:
            y = self.operand(lambda v: self.rank(v) == 2 and self.shape(v)[1] == self.shape(x)[-1])
            self.step("matmul", x, y)

    def draw_boundary(self, x):
        self.step("segment_set", x)

    def draw_update(self, _):
        graph = self.graph
        taken = {graph.nodes[target].storage for target in graph.updates}
        target = self.pick(
            number
            for number, node in graph.inputs.items()
            if node.storage not in taken and all(0 not in p.strides for p in node.placements)
        )
        value = self.operand(lambda v: v != target and self.shape(v) == self.shape(target))
        graph.updates[target] = self.step("cast", value, dtype=self.dtype(target))

    def generate(self):
        weights = {
            self.draw_pointwise: 6,
            self.draw_cast: 1,
            self.draw_reshape: 4,
            self.draw_permute: 2,
            self.draw_stretch: 1,
            self.draw_slice: 2.5,
            self.draw_pad: 2,
            self.draw_window: self.window_weight,
            self.draw_cat: 2,
            self.draw_gather: 1,
            self.draw_scatter: self.scatter_weight,
            self.draw_reduction: 3,
            self.draw_scan: 1,
            self.draw_selection: 1,
            self.draw_matmul: 0.4,
            self.draw_boundary: 0.5,
            self.draw_update: 0.7,
        }
        graph, wanted = self.graph, round(5 * 8 ** self.random.random())
        while len(graph.nodes) - len(graph.inputs) < wanted:
            try:
                if not graph.nodes or self.chance(0.03):
                    self.input(
                        [self.pick(self.sizes) for _ in range(self.pick([1, 2, 2, 3, 3, 4]))]
                    )
                self.random.choices(list(weights), list(weights.values()))[0](self.operand())
            except _Unfit:
                self.sizes[self.random.randrange(4)] = self.pick([*self.sizes, self.new_size()])
        steps = {n: node for n, node in graph.nodes.items() if isinstance(node, Step)}
        used = {operand for step in steps.values() for operand in step.operands}
        ends = [n for n in steps if n not in used and n not in graph.updates.values()]
        graph.outputs = ends + [n for n in graph.nodes if self.chance(0.05)]
        return graph


def generate(seed):
    return _Generator(seed).generate()
