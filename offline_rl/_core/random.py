"""Random numbers as a function of a key, so that an update draws the same alone, in a population or on a GPU."""

import functools
import math

import torch
from torch import Tensor

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
NUMBERS_PER_UPDATE = 2**32
UPDATES_AHEAD = 32
MOST_DRAWN_AHEAD = 4096


def _signed(value: int) -> int:
    """The int64 that has the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


_MIXING_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))
_UPDATE_STRIDE = _signed(_GOLDEN_GAMMA * NUMBERS_PER_UPDATE)


class Random:
    """The source of every random number in an update. Each call gives fresh numbers, on the algorithm's device.

    It is SplitMix64 (Steele, Lea and Flood 2014) in tensor operations. A key of shape [M] gives M independent streams,
    and every result then has that leading dimension.
    """

    def __init__(self, key: Tensor, counters: dict[tuple[int, int], Tensor] | None = None) -> None:
        """`counters` is a cache that sources on one device may share."""
        self._key = key
        self._used = 0
        self._counters = {} if counters is None else counters

    def normal(self, *shape: int) -> Tensor:
        """Standard normal numbers."""
        return ((self._top_bits(shape) + 0.5) * 2.0**-23).erfinv() * math.sqrt(2)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        """Numbers from `low` up to `high`."""
        return self._top_bits(shape) * ((high - low) * 2.0**-24) + (high + low) / 2

    def bernoulli(self, probability: float | Tensor, *shape: int) -> Tensor:
        """Ones with this probability, and otherwise zeros."""
        return (self.uniform(*shape) < probability).to(torch.get_default_dtype())

    def dropout(self, probability: float, *shape: int) -> Tensor:
        """Factors that are 0 with this probability, to 16 bits, and whose mean is 1. One draw serves four."""
        size = math.prod(shape)
        dropped = round(probability * 2**16)
        quarters = _xor_shifted(self._mixed((math.ceil(size / 4),)), 31).view(torch.int16)[..., :size]
        # Whole numbers, so the clamp leaves 0 or 1. A comparison would be slower.
        kept = quarters.to(torch.get_default_dtype()).add_(2**15 + 1 - dropped).clamp_min_(0).clamp_max_(1)
        return kept.mul_(2**16 / (2**16 - dropped)).view((*self._key.shape, *shape))

    def integers(self, count: int, *shape: int) -> Tensor:
        """Whole numbers from 0 to `count - 1`."""
        return _xor_shifted(self._mixed(shape), 31).remainder(count)

    def categorical(self, probabilities: Tensor) -> Tensor:
        """One choice for each row. [B, N] -> [B]."""
        waiting_times = -(-self.uniform(*probabilities.shape)).log1p()
        return (probabilities / waiting_times.clamp(min=1e-30)).argmax(dim=-1)

    def precise_uniform(self, count: int) -> Tensor:
        """Float64 numbers in [0, 1), fine enough to choose among millions of rows."""
        return self.integers(2**53, count).double() * 2.0**-53

    def _top_bits(self, shape: tuple[int, ...]) -> Tensor:
        """Whole numbers in [-2^23, 2^23), which float32 holds exactly. The last mixing round does not change them."""
        return (self._mixed(shape) >> 40).to(torch.get_default_dtype())

    def _mixed(self, shape: tuple[int, ...]) -> Tensor:
        start = self._used
        self._used += math.prod(shape)
        span = (start, self._used)
        if span not in self._counters:
            counts = torch.arange(start + 1, self._used + 1, device=self._key.device)
            self._counters[span] = counts * _signed(_GOLDEN_GAMMA)
        bits = self._key[..., None] + self._counters[span]
        for shift, multiplier in _MIXING_ROUNDS:
            bits = _xor_shifted(bits, shift).mul_(multiplier)
        return bits.view((*self._key.shape, *shape))


def _xor_shifted(bits: Tensor, shift: int) -> Tensor:
    # The mask undoes the sign extension of torch's shift.
    return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))


class GeneratorRandom(Random):
    """The same calls on a CPU `torch.Generator`, for exploring."""

    def __init__(self, generator: torch.Generator, device: torch.device | str = "cpu") -> None:
        self.generator = generator
        self._device = device

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self._device)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(shape).uniform_(low, high, generator=self.generator).to(self._device)

    def bernoulli(self, probability: float | Tensor, *shape: int) -> Tensor:
        return torch.empty(shape).bernoulli_(probability, generator=self.generator).to(self._device)

    def dropout(self, probability: float, *shape: int) -> Tensor:
        return self.bernoulli(1 - probability, *shape) / (1 - probability)

    def integers(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self.generator).to(self._device)

    def categorical(self, probabilities: Tensor) -> Tensor:
        return probabilities.cpu().multinomial(1, generator=self.generator)[:, 0].to(self._device)

    def precise_uniform(self, count: int) -> Tensor:
        return torch.rand(count, dtype=torch.float64, generator=self.generator)


class _DrawnAhead(Random):
    """On a CPU, a small draw costs less than its operations' overhead. So it is made for many updates at once."""

    def __init__(self, stream: "Stream", update: int) -> None:
        self._stream = stream
        self._update = update
        self._used = 0
        self._counters = stream.counters

    @functools.cached_property
    def _key(self) -> Tensor:  # type: ignore[override]
        return self._stream.key_at(self._update)

    def normal(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size > MOST_DRAWN_AHEAD:
            return super().normal(*shape)
        first = self._update - self._update % UPDATES_AHEAD
        place = (self._used, shape)
        if self._stream.normals.get(place, (None,))[0] != first:
            block = Random(self._stream.key_at(torch.arange(first, first + UPDATES_AHEAD)), self._counters)
            block._used = self._used
            self._stream.normals[place] = (first, block.normal(*shape).unbind())
        self._used += size
        return self._stream.normals[place][1][self._update - first].clone()


class Stream:
    """A run's random numbers for one purpose: a fresh `Random` for each update, with no state to save."""

    def __init__(self, seed: int | list[int], device: torch.device | str = "cpu") -> None:
        """Several seeds give a key for each member of a population."""
        keys = list(map(_signed, seed)) if isinstance(seed, list) else _signed(seed)
        self.key = torch.tensor(keys, device=device)
        self.counters: dict[tuple[int, int], Tensor] = {}
        self.normals: dict[tuple[int, tuple[int, ...]], tuple[int, tuple[Tensor, ...]]] = {}

    def key_at(self, update: int | Tensor) -> Tensor:
        return self.key + (_signed(update * _UPDATE_STRIDE) if isinstance(update, int) else update * _UPDATE_STRIDE)

    def at(self, update: int | Tensor) -> Random:
        return Random(self.key_at(update), self.counters)

    def in_sequence(self, update: int) -> Random:
        """The same numbers as `at`, and faster for one CPU stream that is asked for each update in turn."""
        return _DrawnAhead(self, update)
