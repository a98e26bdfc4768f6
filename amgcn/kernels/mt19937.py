"""The output of torch's `bernoulli_(0.5)`, computed without drawing every random number.

torch's CPU generator, MT19937, is linear over GF(2). Any one bit of its outputs is the XOR of that
bit in 134 earlier outputs, at the lags of its characteristic polynomial φ (Matsumoto and
Nishimura, 1998). Since φ(t)² = φ(t²), the recurrence also holds at twice the lags, and therefore
for every second output and for bits packed eight to a byte. The generator is then advanced with
one jump-ahead (Haramoto et al., 2008).
"""

from functools import cache, lru_cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from amgcn.kernels.self_checks import self_check

WORD_COUNT = 624  # n: the 32-bit words of the state, which one twist regenerates
MIDDLE_WORD = 397  # m
TWIST_COEFFICIENTS = 0x9908B0DF  # a
DEGREE = 19937  # of φ: 32 n − 31
STATE_WORDS = slice(3, 3 + WORD_COUNT)  # within torch's generator state, viewed as uint64
MAX_STRIDE = 16  # with a longer stride, the 134 terms of a step would not fit in the CPU cache


def sample_bits(count: int, generator: torch.Generator) -> NDArray:
    """Return the values of `bernoulli_(0.5, generator=generator)`.

    Parameters
    ----------
    count : int
        Number of values, at least 20,000.
    generator : torch.Generator
        CPU generator. It ends in the state in which `bernoulli_` would leave it.

    Returns
    -------
    ndarray of shape (count,), dtype uint8
        Zeros and ones.
    """
    # A value consumes two words, and is 1 if bit 52 of the pair is 0.
    draws_per_twist = WORD_COUNT // 2
    draws, states = [], []
    for _ in range(DEGREE // draws_per_twist + 1):
        draws.append(_draw_integers(draws_per_twist, generator))
        states.append(generator.get_state())
    packed_bits = _extend_and_pack((np.concatenate(draws) >> 52 & 1).astype(np.uint8), count)

    # Jump over the complete twists, then draw the remainder.
    twist_count = (count - 1) // draws_per_twist
    words = np.concatenate([state.numpy().view(np.uint64)[STATE_WORDS] for state in states])
    states[0].numpy().view(np.uint64)[STATE_WORDS] = _xor_rows(
        sliding_window_view(words.astype(np.uint32), WORD_COUNT),
        _compute_jump_powers((twist_count - 1) * WORD_COUNT),
    )
    generator.set_state(states[0])
    _draw_integers(count - twist_count * draws_per_twist, generator)
    return np.unpackbits(~packed_bits, count=count)


def _draw_integers(count: int, generator: torch.Generator) -> NDArray:
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).numpy()


@cache
def _compute_lags() -> NDArray:
    """Return the lags of the recurrence, from the closed form of φ."""
    phi = 1  # a polynomial over GF(2): bit i is the coefficient of tⁱ
    for bit in range(32):
        product = (phi << WORD_COUNT) ^ (phi << MIDDLE_WORD)
        phi = (product >> 1 if bit < 31 else product) ^ (TWIST_COEFFICIENTS >> bit & 1)
    return np.array([DEGREE - power for power in range(DEGREE) if phi >> power & 1])


def _extend_and_pack(bits: NDArray, count: int) -> NDArray:
    """Return at least `count` bits of the sequence that starts with `bits`, eight to a byte."""
    return _extend_sequence(np.packbits(_extend_sequence(bits, 8 * DEGREE)), (count + 7) // 8)


def _extend_sequence(prefix: NDArray, length: int) -> NDArray:
    """Extend the uint8 sequence `prefix` to `length` terms with the recurrence."""
    lags = _compute_lags()
    filled = len(prefix)
    stride = 1
    sequence = np.empty(max(length, filled) + lags.min() * MAX_STRIDE, np.uint8)
    sequence[:filled] = prefix
    while filled < length:
        step = lags.min() * stride  # this many consecutive terms are mutually independent
        windows = sliding_window_view(sequence, step)
        stop = length if stride == MAX_STRIDE else min(length, 2 * stride * DEGREE)
        while filled < stop:
            np.bitwise_xor.reduce(
                windows[filled - stride * lags], out=sequence[filled : filled + step]
            )
            filled += step
        stride *= 2
    return sequence[:length]


@lru_cache(16)
def _compute_jump_powers(distance: int) -> NDArray:
    """Return the powers of t in t^distance mod φ.

    The XOR of the words at those offsets is the word at offset `distance`.
    """
    impulse = (np.arange(DEGREE) == DEGREE - 1).astype(np.uint8)
    response = np.unpackbits(_extend_and_pack(impulse, distance + DEGREE)[distance // 8 :])[:DEGREE]
    terms = sliding_window_view(np.pad(response, (DEGREE, 0)), DEGREE)
    return np.flatnonzero(_xor_rows(terms, DEGREE - np.append(_compute_lags(), 0))[::-1])


def _xor_rows(matrix: NDArray, indices: NDArray) -> NDArray:
    """Return the XOR of the rows `matrix[indices]`, copying at most 128 of them at a time."""
    chunks = np.array_split(indices, len(indices) // 128 + 1)
    return np.bitwise_xor.reduce([np.bitwise_xor.reduce(matrix[chunk]) for chunk in chunks])


@self_check
def check_bit_sampling() -> bool:
    """Check that `sample_bits` gives the values and final generator state of `bernoulli_`."""
    generator = torch.Generator().manual_seed(0)
    reference = torch.Generator().manual_seed(0)
    expected = torch.empty(30_000, dtype=torch.uint8, device="cpu").bernoulli_(
        0.5, generator=reference
    )
    is_equal = np.array_equal(sample_bits(len(expected), generator), expected.numpy())
    return is_equal and torch.equal(generator.get_state(), reference.get_state())
