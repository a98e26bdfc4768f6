"""Conversions between arrays and tensors that avoid copies and waits for the device."""

from collections.abc import Sequence

import torch
from numpy.typing import NDArray
from torch import Tensor


def view_as_tensor(array: NDArray, device: torch.device | str = "cpu") -> Tensor:
    """Return `array` as a tensor on `device`, without a copy on the CPU.

    torch has no read-only tensors, so the caller must not write to the result.
    """
    return torch.as_tensor(
        array if array.flags.writeable else torch.from_dlpack(array), device=device
    )


def download_tensors(tensors: Sequence[Tensor]) -> list[NDArray]:
    """Return the floating-point `tensors`, which are on one device, as arrays.

    They are transferred together, because each transfer waits for the device.
    """
    if not all(tensor.is_cpu for tensor in tensors):
        buffer = torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu()
        parts = buffer.split([tensor.numel() for tensor in tensors])
        tensors = [
            part.view(tensor.shape).to(tensor.dtype)
            for part, tensor in zip(parts, tensors, strict=True)
        ]
    return [tensor.detach().numpy() for tensor in tensors]
