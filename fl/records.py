"""Between tensors and Flower's records, with one copy each way where Flower's own makes three."""

import functools
import io
from collections.abc import Sequence

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

_STYPE = "numpy.ndarray"
_DTYPES = {
    str(dtype): dtype
    for code in ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
    for dtype in (np.dtype("<" + code), np.dtype(">" + code))
}


def to_array(values: np.ndarray) -> Array:
    data = b"".join([_header(values.dtype.str, values.shape), np.ascontiguousarray(values).data])
    return Array(str(values.dtype), values.shape, _STYPE, data)


def from_array(array: Array) -> np.ndarray:
    """A read-only view of the message. Raises ValueError unless it holds the numbers it declares.

    Unlike `Array.numpy`, it allocates nothing on the word of a header.
    """
    if array.stype != _STYPE or array.dtype not in _DTYPES:
        raise ValueError("it is not a NumPy array of real numbers")
    dtype = _DTYPES[array.dtype]
    shape = tuple(map(int, array.shape))  # Flower lets True pass for 1, and NumPy does not
    fortran_order, offset = _layout(array.data, dtype, shape)
    values = np.frombuffer(array.data, dtype, offset=offset)
    return values.reshape(shape, order="F" if fortran_order else "C")


def to_record(row: Tensor) -> ArrayRecord:
    return ArrayRecord({"model": to_array(row.cpu().numpy())})


def to_rows(records: Sequence[ArrayRecord], device: torch.device) -> Tensor:
    rows = np.stack(
        [from_array(array) for record in records for array in record.values()], dtype=np.float32
    )
    return torch.from_numpy(rows).to(device)


def _layout(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> tuple[bool, int]:
    """Whether the values are in Fortran order, and where they begin."""
    usual = _header(dtype.str, shape)
    if data.startswith(usual):
        return False, len(usual)
    file, npy = io.BytesIO(data), np.lib.format
    try:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        found_shape, fortran_order, found_dtype = read_header(file)
    except Exception as error:  # NumPy parses it as Python, which can fail in many ways
        raise ValueError("its header cannot be read") from error
    if (found_dtype, found_shape) != (dtype, shape):
        raise ValueError("its header contradicts its declared type or shape")
    return fortran_order, file.tell()


@functools.lru_cache(maxsize=1024)
def _header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """As numpy.save writes it, which is Flower's wire format."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return header.getvalue()
