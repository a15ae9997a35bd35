"""Our reading of weight files, held against safetensors and PyTorch, which wrote them."""

import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from budwood.checkpoints.locate import Source
from budwood.checkpoints.tensors import Tensors

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.int64, torch.bool)


def save_legacy(tensors, path):
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


def repacked(compression):
    def save(tensors, path):
        torch.save(tensors, first := path.with_name("first"))
        with zipfile.ZipFile(first) as old, zipfile.ZipFile(path, "w", compression) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))

    return save


@pytest.mark.parametrize(
    "save", [save_file, torch.save, save_legacy, repacked(zipfile.ZIP_STORED), repacked(zipfile.ZIP_DEFLATED)]
)
def test_every_slice_is_the_librarys(tmp_path, save):
    torch.manual_seed(0)
    saved = {
        f"{dtype}{shape}": (torch.randn(shape) * 9).to(dtype)
        for dtype in DTYPES
        for shape in ((), (7,), (5, 6), (3, 4, 2), (0, 3))
        if save is not save_legacy or dtype != torch.float8_e4m3fn  # which is younger than that format
    }
    if save is not save_file:
        whole = torch.randn(8, 6)
        saved |= {"whole": whole, "shared": whole, "rows": whole[3:], "turned": whole.T, "columns": whole[1:, 2:5]}
    save(saved, tmp_path / ("model.safetensors" if save is save_file else "pytorch_model.bin"))
    tensors = Tensors(Source("it", tmp_path))
    for name, tensor in saved.items():
        assert f"torch.{tensors.dtype(name)}" == str(tensor.dtype)
        for slices in ((), (slice(1, 3),), (slice(2, 99),), (slice(None), slice(1, 3)), (slice(1, 2), slice(2, 9))):
            if len(slices) <= tensor.ndim:
                found = tensors.read(name, *slices).astype(np.float32)
                np.testing.assert_array_equal(found, tensor.float()[slices].numpy(), strict=True)


@pytest.mark.linux_only("/proc")
@pytest.mark.parametrize(("save", "name"), [(save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")])
def test_a_slice_reads_and_takes_only_its_own_size(tmp_path, save, name):
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    save({"large": torch.ones(2000, 2000)}, tmp_path / name)  # 16 MB
    Tensors(Source("it", tmp_path))  # so that its imports do not count
    before = bytes_read()
    tracemalloc.start()
    try:
        tensors = Tensors(Source("it", tmp_path))
        assert tensors.read("large", slice(50, 60)).sum() == 20_000
        assert tensors.read("large", slice(None), slice(50, 60)).sum() == 20_000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**20 and bytes_read() - before < 2**22
