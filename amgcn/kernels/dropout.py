"""Dropout that generates the masks of `F.dropout` several times as fast.

On the CPU, `bernoulli_` compares the low 53 bits of one 64-bit draw per element with the
probability, in a scalar loop. Drawing the integers and comparing them as a vector gives the same
mask and the same final generator state. For p = 0.5, mt19937.py skips most of the draws too.
These properties depend on the torch build, so they are checked once; a build that fails the check
uses `F.dropout`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from amgcn.kernels.mt19937 import check_bit_sampling, sample_bits
from amgcn.kernels.self_checks import make_test_tensor, self_check
from amgcn.kernels.sparse import Operand, SparseMatrix

CHUNK_SIZE = 2**15  # draws per chunk: few enough that torch keeps them in one core's cache
MIN_BIT_SAMPLING_SIZE = 500_000  # a smaller mask is faster to draw than to compute by `sample_bits`


def apply_dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """Return `F.dropout(x, p, training)`, with the same values and random stream."""
    if not training or p == 0:
        return x
    if not _supports_fast_mask(x, p):
        return F.dropout(x, p)
    return x * _scale_mask(_sample_mask(x.numel(), 1 - p), x, 1 - p)


def apply_relu_dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """Return `F.dropout(x.relu(), p, training)`, saving one tensor for backward, not three."""
    return next(apply_relu_dropout_to_each([x], p)) if training else x.relu()


def apply_relu_dropout_to_each(
    tensors: Sequence[Tensor], p: float, exact: bool = True
) -> Iterator[Tensor]:
    """Apply ReLU and dropout to each tensor, drawing all masks in one pass, which is faster.

    Parameters
    ----------
    tensors : sequence of Tensor
        Inputs of any shapes.
    p : float
        Probability that an element is zeroed.
    exact : bool, default=True
        Whether the masks must equal those of `F.dropout`. If False, they use fewer random bits.

    Returns
    -------
    iterator of Tensor
        The outputs in the order of `tensors`, each computed when it is requested.
    """
    if not (all(_supports_fast_mask(x, p) for x in tensors) and check_threshold_backward()):
        return (apply_dropout(x.relu(), p) for x in tensors)
    sizes = [x.numel() for x in tensors]
    sample_mask = _sample_mask if exact else _sample_low_precision_mask
    masks = sample_mask(sum(sizes), 1 - p).split(sizes)
    return (_ReluDropout.apply(x, 1 - p, mask) for x, mask in zip(tensors, masks, strict=True))


def drop_entries(x: Operand, p: float, training: bool = True) -> Operand:
    """Apply dropout with probability `p` to a tensor, or to a `SparseMatrix`'s stored values."""
    if not isinstance(x, SparseMatrix):
        return apply_dropout(x, p, training)
    return x.with_values(apply_dropout(x.values, p)) if training and p else x


def apply_dense_dropout(matrix: SparseMatrix, p: float) -> SparseMatrix | None:
    """Apply `F.dropout` to the dense form of `matrix`, without materialising that form.

    One number is drawn for each element, stored or not, so the random stream is that of
    `F.dropout`. Return None if `matrix` or `p` is unsupported.
    """
    if not (_supports_fast_mask(matrix.values, p) and matrix.csr.has_sorted_indices):
        return None
    size = matrix.shape.numel()
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.csr.indptr))
    flat_indices = rows * matrix.shape[1] + matrix.csr.indices
    boundaries = np.searchsorted(flat_indices, np.arange(CHUNK_SIZE, size, CHUNK_SIZE))
    chunks = zip(np.split(flat_indices % CHUNK_SIZE, boundaries), _draw_chunks(size), strict=False)
    draws = np.concatenate([np.empty(0, np.int64), *(chunk[offsets] for offsets, chunk in chunks)])
    mask = torch.from_numpy(_threshold_draws(draws, 1 - p))
    return matrix.with_values(matrix.values * _scale_mask(mask, matrix.values, 1 - p))


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep_probability: float, mask: Tensor) -> Tensor:
        output = _scale_mask(mask, x, keep_probability).mul_(x).relu_()
        ctx.keep_probability = keep_probability
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        # The output is positive exactly where both the mask and ReLU pass the gradient.
        grad_input = torch.ops.aten.threshold_backward(grad_output, *ctx.saved_tensors, 0)
        return grad_input.div_(ctx.keep_probability), None, None


def _supports_fast_mask(x: Tensor, p: float) -> bool:
    return x.is_cpu and x.is_contiguous() and 0 < p < 1 and check_dropout_masks()


def _sample_mask(
    size: int, keep_probability: float, generator: torch.Generator | None = None
) -> Tensor:
    """Return the `size` values of `bernoulli_(keep_probability)` as uint8."""
    if keep_probability == 0.5 and size >= MIN_BIT_SAMPLING_SIZE and check_bit_sampling():
        return torch.from_numpy(sample_bits(size, generator or torch.default_generator))
    mask = np.empty(size, bool)
    for i, draws in enumerate(_draw_chunks(size, generator)):
        _threshold_draws(draws, keep_probability, out=mask[i * CHUNK_SIZE : (i + 1) * CHUNK_SIZE])
    return torch.from_numpy(mask.view(np.uint8))


def _sample_low_precision_mask(size: int, keep_probability: float) -> Tensor:
    """Return a uint8 Bernoulli mask that uses at most 15 random bits per element of a large one."""
    if keep_probability == 0.5 and size < MIN_BIT_SAMPLING_SIZE:
        return _sample_mask(size, keep_probability)
    if keep_probability == 0.5:
        words = torch.empty(math.ceil(size / 64), dtype=torch.int64, device="cpu")
        words.random_(-(2**63), None)  # by default, the sign bit would be 0
        return torch.from_numpy(np.unpackbits(words.numpy().view(np.uint8), count=size))
    draws = torch.empty(math.ceil(size / 4), dtype=torch.int64, device="cpu").random_()
    mask = (draws.numpy().view(np.int16)[:size] & 0x7FFF) < int(keep_probability * 0x7FFF)
    return torch.from_numpy(mask.view(np.uint8))


def _scale_mask(mask: Tensor, x: Tensor, keep_probability: float) -> Tensor:
    """Return `mask / keep_probability` with the shape and dtype of `x`."""
    return mask.view(x.shape).to(x.dtype).div_(keep_probability)


def _draw_chunks(size: int, generator: torch.Generator | None = None) -> Iterator[NDArray]:
    """Yield `size` random int64 values in chunks. Each chunk overwrites the previous one."""
    buffer = torch.empty(min(CHUNK_SIZE, size), dtype=torch.int64, device="cpu")
    for start in range(0, size, CHUNK_SIZE):
        yield buffer[: size - start].random_(generator=generator).numpy()


def _threshold_draws(draws: NDArray, probability: float, out: NDArray | None = None) -> NDArray:
    """Convert `draws` to Bernoulli outcomes as `bernoulli_` does. `draws` is overwritten."""
    draws &= 2**53 - 1
    return np.less(draws, math.ceil(probability * 2**53), out=out)


@self_check
def check_threshold_backward() -> bool:
    """Check that `aten.threshold_backward` computes the gradient of ReLU."""
    grad, x = make_test_tensor(2, 40)
    return torch.equal(torch.ops.aten.threshold_backward(grad, x, 0), grad * (x > 0))


@self_check
def check_dropout_masks() -> bool:
    """Check that `_sample_mask` gives the values and final generator state of `bernoulli_`."""
    generator = torch.Generator().manual_seed(0)
    reference = torch.Generator().manual_seed(0)
    expected = torch.empty(4096, device="cpu").bernoulli_(0.4, generator=reference).div_(0.4)
    mask = _scale_mask(_sample_mask(len(expected), 0.4, generator), expected, 0.4)
    return torch.equal(mask, expected) and torch.equal(generator.get_state(), reference.get_state())
