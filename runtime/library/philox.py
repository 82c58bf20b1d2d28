"""The Philox 4x32-10 generator in torch ops, and its state in torch's default generators."""

from __future__ import annotations

import threading
from functools import lru_cache

import torch

from fuser.runtime.common.forking import free_after_fork

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_LOW = 0xFFFFFFFF
_OFFSET_UNIT = 4  # torch counts words, and we count blocks of four
_COUNTED_DRAWS = 4096
# torch has no call that reads a generator's offset and advances it in one step.
_offset_lock = free_after_fork(threading.Lock())


def philox(seed: torch.Tensor, offset: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The twin of `philox` in the prelude, on int64 tensors."""
    key, counter = _halves(seed), [*_halves(offset), *_halves((index >> 2) & (2**62 - 1))]
    for _ in range(_ROUNDS):
        low0, high0 = _halves(counter[0] * _MULTIPLIERS[0])
        low1, high1 = _halves(counter[2] * _MULTIPLIERS[1])
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(half + step) & _LOW for half, step in zip(key, _KEY_STEPS)]
    is_odd = index & 1 == 1
    first, second = (torch.where(is_odd, counter[i + 1], counter[i]) for i in (0, 2))
    return torch.where(index & 2 == 2, second, first)


def _halves(x: torch.Tensor) -> list[torch.Tensor]:
    return [x & _LOW, (x >> 32) & _LOW]


def take_state(device: torch.device, draws: int = 1) -> torch.Tensor:
    """`[seed, offset]` on `device`. Offsets up to `offset + draws` will not be given again."""
    if device.type != "cuda":
        seed, offset = torch.initial_seed(), _take_cpu_offset(draws)
    elif torch.cuda.is_current_stream_capturing():
        # The generator's state cannot be read now, and each replay needs its own.
        return torch.empty(2, dtype=torch.int64, device=device).random_()
    else:
        generator = torch.cuda.default_generators[device.index]
        with _offset_lock:
            seed, offset = generator.initial_seed(), generator.get_offset() // _OFFSET_UNIT
            generator.set_offset((offset + draws) * _OFFSET_UNIT)
    state = torch.tensor([seed, offset], dtype=torch.uint64, device="cpu").view(torch.int64)
    return state.to(device, non_blocking=True)


def _take_cpu_offset(draws: int) -> int:
    """The CPU's generator has no offset. The place of a draw among the first since seeding stands
    for it, as on a GPU, and past those the draw itself."""
    first = _draw(draws, torch.default_generator)[0]
    return _first_draws(torch.initial_seed()).get(first, first)


@lru_cache(maxsize=4)
def _first_draws(seed: int) -> dict[int, int]:
    draws = _draw(_COUNTED_DRAWS, torch.Generator().manual_seed(seed))
    return {draw: place for place, draw in enumerate(draws)}


def _draw(count: int, generator: torch.Generator) -> list[int]:
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).tolist()
