"""Between tensors and Flower's records, with as few copies as can be."""

import functools
import io
from collections.abc import Mapping, Sequence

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
    if _is_still_a_tensor(array):
        return to_tensor(array).cpu().numpy()
    if array.stype != _STYPE or array.dtype not in _DTYPES:
        raise ValueError("it is not a NumPy array of real numbers")
    dtype = _DTYPES[array.dtype]
    shape = tuple(map(int, array.shape))  # Flower lets True pass for 1, and NumPy does not
    fortran_order, offset = _layout(array.data, dtype, shape)
    values = np.frombuffer(array.data, dtype, offset=offset)
    return values.reshape(shape, order="F" if fortran_order else "C")


class _Row(Array):
    """A tensor that becomes bytes only if somebody reads them, which in one process few do."""

    def __init__(self, values: Tensor) -> None:
        dtype = str(values.dtype).removeprefix("torch.")
        vars(self).update(dtype=dtype, shape=tuple(values.shape), stype=_STYPE, values=values)

    @functools.cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return to_array(vars(self)["values"].cpu().numpy()).data

    def numpy(self) -> np.ndarray:
        return np.array(to_tensor(self).cpu().numpy())

    def __reduce__(self) -> tuple:
        """A view would be pickled with all that it is a view of."""
        return Array, (self.dtype, self.shape, self.stype, self.data)


def _is_still_a_tensor(array: Array) -> bool:
    return isinstance(array, _Row) and "data" not in vars(array)


def to_tensor(array: Array) -> Tensor:
    """Read it only: it may be the sender's own."""
    if _is_still_a_tensor(array):
        return vars(array)["values"]
    return torch.from_numpy(from_array(array).astype(np.float32))


def record_with(arrays: Mapping[str, Array]) -> ArrayRecord:
    record = ArrayRecord()  # which is three times as fast as passing them
    for key, array in arrays.items():
        record[key] = array
    return record


def to_record(row: Tensor) -> ArrayRecord:
    """The row must not change while the record is in use."""
    return record_with({"model": _Row(row)})


def to_rows(arrays: Sequence[Array], device: torch.device) -> Tensor:
    """Read them only. Rows that already follow each other in one table are not copied."""
    rows = [to_tensor(array).to(device) for array in arrays]
    first, step = rows[0], rows[0].nbytes
    room = first.untyped_storage().nbytes() - first.storage_offset() * first.itemsize
    if len(rows) * step <= room and all(
        row.data_ptr() == first.data_ptr() + place * step for place, row in enumerate(rows)
    ):
        return first.as_strided((len(rows), len(first)), (len(first), 1))
    return torch.stack(rows)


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
