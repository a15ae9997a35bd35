"""Whole models on Arm, against transformers and PEFT on the host. Experts and recurrences are among them."""

import pytest
from plugin import HostWorkshop, ask_host

import budwood

IDS = [1, *range(7, 600, 9)]
tiny = HostWorkshop()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text", "lfm2", "gemma4_text", "gpt_oss"])
def test_logits(family):
    base = tiny.base(family)
    adapter = tiny.adapter("dora", family)
    with budwood.load(adapter, base=base, quantize="none") as model:
        assert model.base.is_fast_path
        actual = model.logits(IDS)
    assert ask_host("divergence", ask_host("expected_logits", base, adapter, IDS), actual) < 1e-7
