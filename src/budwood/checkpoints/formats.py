"""Where each tensor lies in a file of safetensors' or PyTorch's format.

Both libraries read part of a tensor only from a mapped file: safetensors' `pread` back end reads all of the tensor for
each slice. So we find the bytes, and read them ourselves.
"""

import json
import math
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the names of the short floats)
import numpy as np

from budwood.checkpoints.files import OpenFile
from budwood.errors import LoadError, first_line, needs_extra

SAFETENSORS_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip
LENGTH_BYTES = 8  # a safetensors file starts with the length of its header
LONGEST_HEADER = 100_000_000  # bytes; the format's own limit
ZIP_HEADER = struct.Struct("<26xHH")  # of a record; it ends with the lengths of two fields that follow it

Slices = tuple[slice, ...]  # of rows, then of columns; without steps


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Slices], np.ndarray]


def open_tensors(file: OpenFile) -> dict[str, Stored]:
    return _open_pickle(file) if file.path.suffix == ".bin" else _open_safetensors(file)


def _read_rows(file: OpenFile, offset: int, shape: tuple[int, ...], dtype: str, slices: Slices) -> np.ndarray:
    """Of a tensor that lies row after row from `offset` on."""
    sizes = (*shape, 1, 1)  # so that a scalar and a vector have rows and columns too
    rows = range(sizes[0])[slices[0] if slices else slice(None)]
    columns = range(sizes[1])[slices[1] if len(slices) > 1 else slice(None)]
    column_bytes = math.prod(shape[2:]) * np.dtype(dtype).itemsize
    row_bytes = sizes[1] * column_bytes
    if len(columns) == sizes[1]:
        data = file.read([offset + rows.start * row_bytes], len(rows) * row_bytes)
    else:
        starts = (offset + row * row_bytes + columns.start * column_bytes for row in rows)
        data = file.read(starts, len(columns) * column_bytes)
    return data.reshape(-1).view(dtype).reshape((len(rows), len(columns), *shape[2:])[: len(shape)])


def _open_safetensors(file: OpenFile) -> dict[str, Stored]:
    try:
        return _read_header(file)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise LoadError(f"{file.path} is truncated, damaged or unreadable: {first_line(error):.200}") from error


def _read_header(file: OpenFile) -> dict[str, Stored]:
    length = int.from_bytes(file.read([0], min(LENGTH_BYTES, file.size)).tobytes(), "little")
    data_start = LENGTH_BYTES + length
    if length > LONGEST_HEADER or data_start > file.size:
        raise ValueError("it has no whole header.")
    header = json.loads(file.read([LENGTH_BYTES], length).tobytes().decode())
    header.pop("__metadata__", None)
    found, filled = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in SAFETENSORS_DTYPES:
            raise ValueError(f"{name!a} has the unknown type {entry['dtype']!a}.")
        shape, dtype = tuple(entry["shape"]), SAFETENSORS_DTYPES[entry["dtype"]]
        if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise ValueError(f"{name!a} has no shape.")
        end = filled + math.prod(shape) * np.dtype(dtype).itemsize
        if entry["data_offsets"] != [filled, end]:
            raise ValueError(f"{name!a} does not lie where its header says.")
        found[name] = Stored(shape, dtype, partial(_read_rows, file, data_start + filled, shape, dtype))
        filled = end
    if data_start + filled != file.size:
        raise ValueError(f"it has {file.size} bytes, and its header says {data_start + filled}.")
    return dict(sorted(found.items()))


def _open_pickle(file: OpenFile) -> dict[str, Stored]:
    with needs_extra("torch", f"Reading {file.path.name}"):
        import torch
    with file.stream() as stream:
        try:
            if zipfile.is_zipfile(stream):
                records = _plain_records(file, zipfile.ZipFile(stream))
                stream.seek(0)
                tensors = torch.load(stream, map_location="meta", weights_only=True)  # reads no values
                found = {name: _in_file(file, tensor, records) for name, tensor in tensors.items()}
                if None not in found.values():
                    return {name: stored for name, stored in found.items() if stored}
            stream.seek(0)  # the format before PyTorch 1.6, or packed again by another program
            tensors = torch.load(stream, map_location="cpu", weights_only=True)
            return {name: _in_memory(tensor) for name, tensor in tensors.items()}
        except Exception as error:  # unpickling can raise anything
            raise LoadError(f"{file.path} is damaged, or holds more than tensors: {first_line(error)}") from error


def _plain_records(file: OpenFile, archive: zipfile.ZipFile) -> dict[int, int]:
    """The length of each record that is not compressed, by where its data start."""
    lengths = {}
    for record in archive.infolist():
        if record.compress_type == zipfile.ZIP_STORED:
            name_bytes, extra_bytes = ZIP_HEADER.unpack(file.read([record.header_offset], ZIP_HEADER.size).tobytes())
            lengths[record.header_offset + ZIP_HEADER.size + name_bytes + extra_bytes] = record.file_size
    return lengths


def _dtype_name(tensor: Any) -> str:
    return np.dtype(str(tensor.dtype).removeprefix("torch.")).name


def _in_file(file: OpenFile, tensor: Any, records: dict[int, int]) -> Stored | None:
    """None where no plain record holds its values."""
    shape, dtype, item_bytes = tuple(tensor.shape), _dtype_name(tensor), tensor.element_size()
    strides = [stride * item_bytes for stride in tensor.stride()]
    last_item = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    length = last_item + item_bytes if tensor.numel() else 0
    record, skipped = tensor.untyped_storage()._checkpoint_offset, tensor.storage_offset() * item_bytes
    if record not in records or skipped + length > records[record]:
        return None
    if tensor.is_contiguous():
        return Stored(shape, dtype, partial(_read_rows, file, record + skipped, shape, dtype))

    def read_view(slices: Slices) -> np.ndarray:
        return np.ndarray(shape, dtype, file.read([record + skipped], length), strides=strides)[slices].copy()

    return Stored(shape, dtype, read_view)


def _in_memory(tensor: Any) -> Stored:
    import torch

    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    array = data.view(_dtype_name(tensor)).reshape(tuple(tensor.shape))
    return Stored(array.shape, array.dtype.name, lambda slices: np.array(array[slices]))
