"""Calibrated 4 bits."""

import gc
import weakref

import numpy as np
import pytest
from support import oracle
from support.real import SMOL

import budwood
from budwood.backends.cpu.calibration import search_int4
from budwood.checkpoints.quantize import NF4
from budwood.decoder import checkpoint as checkpoint_module
from budwood.decoder.calibrated import MOST_BITS
from budwood.decoder.weights import Weights
from budwood.loading import calibration

IDS = [1, *range(7, 600, 4)]


def test_the_search_beats_nf4_most_where_the_energy_is():
    random = np.random.default_rng(0)
    weights = random.standard_normal((50, 200), np.float32)
    weights[0] = 0
    energies = np.where(np.arange(200) % 32, 1, 300).astype(np.float32)
    searched, plain = (
        (one.dense()[:, :200] - weights) ** 2 for one in (search_int4(weights, energies), NF4.quantize(weights))
    )
    assert (searched @ energies <= plain @ energies).all() and (searched @ energies).sum() < 0.4 * (
        plain @ energies
    ).sum()


@pytest.mark.parametrize("family", ["llama/odd", "qwen3_5_moe_text", "gemma4_text", "phi3"])
def test_it_is_nearer_than_nf4_within_its_bits(tiny, family):
    adapter = tiny.adapter("plain", family)
    expected = oracle.logits(oracle.reference(tiny.base(family), adapter), IDS)
    errors = {}
    for quantize in ("int4", "nf4"):
        with budwood.load(adapter, quantize=quantize) as model:
            errors[quantize] = np.median([oracle.kl(*rows) for rows in zip(expected, model.logits(IDS), strict=True)])
            checkpoint = model.base.runner.decoder.weights.checkpoint
        if quantize == "int4":
            modules = [module for module in checkpoint.matrices if checkpoint.takes_calibration(module)]
            counts = [checkpoint.matrices[module].outputs * checkpoint.matrices[module].inputs for module in modules]
            bits = np.average(
                [8 * checkpoint.format(module, "int4").weight_bytes for module in modules], weights=counts
            )
            assert 4.25 < bits <= MOST_BITS
    assert errors["int4"] < 0.8 * errors["nf4"]


def test_it_is_the_same_on_any_threads(tiny, monkeypatch):
    logits = []
    for threads in (1, 3):
        monkeypatch.setattr(calibration, "VERSION", f"on {threads} threads")
        with budwood.load(tiny.base("qwen3_moe"), quantize="int4", threads=threads) as model:
            logits.append(model.logits(IDS))
    assert np.array_equal(*logits)


def test_the_nf4_weights_go_before_the_int4_ones_come(tiny, monkeypatch):
    mapped, make = [], Weights.__init__

    def make_alone(weights, *arguments):
        assert all(earlier() is None for earlier in mapped)
        make(weights, *arguments)
        mapped.append(weakref.ref(next(iter(weights._prepared.values())).base))

    monkeypatch.setattr(calibration, "VERSION", "with no collections")
    monkeypatch.setattr(Weights, "__init__", make_alone)
    gc.disable()
    try:
        budwood.load(tiny.base(), quantize="int4").close()
    finally:
        gc.enable()
    assert len(mapped) == 2


def test_the_huge_inputs_of_a_real_models_first_position_count():
    reference, squares = oracle.reference(SMOL), {}
    for name, module in reference.model.named_modules():
        if name.endswith("down_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: squares.update({name: x[0][0, 0].numpy() ** 2}))
    oracle.logits(reference, [504])
    with budwood.load(SMOL, quantize="int4") as model:
        energies = model.base.runner.decoder.weights.checkpoint.calibration.energies
    name = max(squares, key=lambda name: squares[name].max())
    assert 0.5 < energies[name][squares[name].argmax()] / squares[name].max() < 2


def test_auto_takes_it_where_int8_does_not_fit(tiny, monkeypatch):
    with budwood.load(tiny.base()) as model:
        sizes = model.base.sizes
    for memory, expected in ((sizes["int8"], "int4"), (sizes["int4"], "nf4")):
        monkeypatch.setattr(checkpoint_module, "available_memory", lambda memory=memory: 1.2 * memory)
        with budwood.load(tiny.base()) as model:
            assert model.quantize == expected
