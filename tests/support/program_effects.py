"""Everything that a caller can observe of a torch program, and its comparison with eager's."""

import re
from dataclasses import dataclass

import torch


@dataclass
class Effects:
    results: list[torch.Tensor]
    layouts: list[tuple]
    """For each input and result: its strides, and whether it requires a gradient."""
    aliases: list[tuple[int, int]]
    """For each input and result: the first of them in the same storage, and its offset from it."""
    storages: list[torch.Tensor]
    """The whole storage of each input, with the elements that the input does not cover."""
    gradients: list[torch.Tensor]


def storage_of(tensor):
    return tensor.untyped_storage()._cdata


def observe(function, inputs, leaves):
    """Calls `function`, and differentiates its results with respect to `leaves`."""
    results = list(function(*inputs))
    tensors = [*inputs, *results]
    # Backward runs first, so that a value which it overwrites shows as a difference.
    gradients = differentiate(tensors, leaves)
    return Effects(
        results=[result.detach() for result in results],
        layouts=[(_strides(tensor), tensor.requires_grad) for tensor in tensors],
        aliases=[_alias(tensor, tensors) for tensor in tensors],
        storages=[x.new_empty(0).set_(x.untyped_storage()) for x in inputs],
        gradients=gradients,
    )


def differentiate(tensors, leaves):
    """The gradients of a fixed mix of `tensors`. A leaf that is unused gets zeros."""
    roots = [tensor for tensor in tensors if tensor.requires_grad]
    if not roots:
        return []
    weights = [
        (torch.arange(root.numel()).add(place) % 5 - 2).view(root.shape).to(root)
        for place, root in enumerate(roots)
    ]
    return list(torch.autograd.grad(roots, leaves, weights, materialize_grads=True))


def assert_same(actual, expected):
    """Values are small integers, so any order of the arithmetic must give the same ones."""
    for field in ("results", "storages"):
        torch.testing.assert_close(
            {field: getattr(actual, field)}, {field: getattr(expected, field)}, rtol=0, atol=0
        )
    for field in ("layouts", "aliases"):
        ours, eagers = getattr(actual, field), getattr(expected, field)
        assert ours == eagers, f"the {field} are {ours}, but eager's are {eagers}"
    assert_same_gradients(actual.gradients, expected.gradients)


def assert_same_gradients(actual, expected):
    assert len(actual) == len(expected)
    for ours, eagers in zip(actual, expected):
        # Ties share the gradient of a maximum, so gradients need not be integers.
        rounding = 1e-5 * max(1.0, eagers.abs().max().item())
        torch.testing.assert_close({"gradient": ours}, {"gradient": eagers}, rtol=0, atol=rounding)


def gradients_after_write(function, inputs, leaves, place):
    """The gradients if the caller overwrites an input or a result between forward and backward.

    They are None if autograd notices the write and refuses, which it may do.
    """
    tensors = [*inputs, *function(*inputs)]
    tensors[place].detach().zero_()
    try:
        return differentiate(tensors, leaves)
    except RuntimeError as error:
        if re.search("modified (by an )?inplace", str(error)):
            return None
        raise


def _strides(tensor):
    """The stride of a dimension with one element means nothing."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def _alias(tensor, tensors):
    first = next(i for i, other in enumerate(tensors) if storage_of(other) == storage_of(tensor))
    return first, tensor.storage_offset() - tensors[first].storage_offset()
