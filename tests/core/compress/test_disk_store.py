"""A `DiskStore` moves tensors into files, and frees the disk with them."""

import pytest
import torch

import qplug
from qplug.compress import disk_store, memory
from qplug.compress.calibration import placement


def test_a_lent_block_returns_to_its_files(tmp_path):
    model, store = torch.nn.Sequential(torch.nn.Linear(128, 128)), disk_store.DiskStore(tmp_path, 0)
    store.keep(model[0].weight)
    store.catch_up()
    address = model[0].weight.data_ptr()
    # torch copies tensors to a CPU of another number.
    with placement.lent(model, "0", torch.device("cpu", 1)):
        assert memory.is_in_memory(model[0].weight)
    assert model[0].weight.data_ptr() == address


def test_a_store_leaves_no_view_behind_and_frees_the_disk_with_the_tensors(tmp_path):
    store, shared, alone = disk_store.DiskStore(tmp_path, 0), torch.ones(2**14), torch.ones(2**14)
    view = shared[:4]
    store.keep(shared), store.keep(alone), store.catch_up()
    assert memory.is_mapped(alone)
    assert alone.sum() == len(alone)
    shared.add_(1)
    assert view.tolist() == [2] * 4
    assert store.bytes_on_disk == alone.nbytes
    del alone
    assert store.bytes_on_disk == 0
    assert not list(tmp_path.iterdir())


def test_a_store_turns_to_the_memory_when_the_disk_is_full_and_then_refuses(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "free_disk", lambda folder: 1000)
    store = disk_store.DiskStore(tmp_path, 0)
    assert store.room_for(1000, torch.float32) is None
    monkeypatch.setattr(disk_store, "free_memory", lambda: 2000)
    with pytest.raises(qplug.UsageError, match=r"has 1.00 kB free, and the memory 2.00 kB"):
        store.room_for(1000, torch.float32)
