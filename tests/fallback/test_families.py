"""Wrappers, hybrids and experts on the second runner, against transformers and PEFT."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle
from support.edits import edit_json
from support.second_runner import TEXT, WRAPPERS, open_for_training, save_adapter, save_base
from support.tiny import END_OF_TURN, EOS, VOCABULARY
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

import budwood
from budwood.backends.interface import Chunk
from budwood.checkpoints.locate import locate
from budwood.checkpoints.tensors import Tensors
from budwood.errors import BudwoodError, UnsupportedError
from budwood.fallback.model import TorchModel
from budwood.fallback.runner import TorchRunner

IDS = [1, *np.random.default_rng(0).integers(5, VOCABULARY, 29).tolist()]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda family: save_base(family, tmp_path_factory.mktemp("base")))


@pytest.fixture
def off_the_fast_path(monkeypatch):
    def decline(*arguments, **options):
        raise UnsupportedError("a test's wish")

    monkeypatch.setattr("budwood.loading.runners._place", decline)


def open_model(folder, quantize="none"):
    """Without the engine and the tokenizer, which take seconds to describe."""
    return TorchModel(Tensors(locate(folder)), quantize, on_gpu=False, threads=1, remote_code=False)


def assert_matches(reference, adapter):
    """A prompt, then a token at a time. A fork with other tokens, and a shorter sequence, run in between."""
    runner = TorchRunner(context=100, kv_tokens=1000)

    def run(sequence, tokens):
        [logits] = runner.forward([Chunk(cache=sequence, tokens=tokens, scored_rows=len(tokens))])
        if isinstance(logits, Exception):
            raise logits
        return logits.scores

    sequence = runner.open(adapter, "")
    rows = [run(sequence, IDS[:-4])]
    for token in IDS[-4:]:
        run(sequence.fork(), [9])
        rows.append(run(sequence, [token]))
    run(runner.open(adapter, ""), IDS[:3])
    np.testing.assert_allclose(np.concatenate(rows), oracle.logits(reference, IDS), atol=5e-4)


@pytest.mark.parametrize("family", [*TEXT, *WRAPPERS])
def test_each_family_with_its_lora(base_of, tmp_path, family):
    base = base_of(family)
    reference = save_adapter(base, tmp_path)
    bare, _ = open_for_training(base)
    assert oracle.kl(oracle.logits(bare, IDS), oracle.logits(reference, IDS)) > 1e-3
    model = open_model(base)
    assert_matches(reference, model.load_adapter(locate(tmp_path)))
    assert_matches(bare, model.base)


@pytest.mark.parametrize(
    ("family", "through", "options"),
    [
        ("llama4", "causal", {}),
        ("llama4", "text", {}),
        ("qwen3_5", "causal", {"target_modules": ["in_proj_qkv", "lm_head", "embed_tokens"], "use_dora": True}),
        ("qwen3_5", "causal", {"modules_to_save": ["lm_head", "norm"], "trainable_token_indices": IDS[:3]}),
        ("qwen3_5_moe", "causal", {"rank_pattern": {r"^model\.layers\.1\.self_attn\.q_proj": 5}}),
        ("qwen3_5_moe", "text", {}),
        ("gemma4", "named", {"target_modules": ["embed_tokens_per_layer", "embed_tokens"]}),
        ("gemma4", "text", {}),
        ("mistral3", "text", {}),
        ("mixtral", "text", {}),
    ],
)
def test_adapters_trained_through_another_class(base_of, tmp_path, family, through, options):
    base = base_of(family)
    reference = save_adapter(base, tmp_path, through, **options)
    model = open_model(base)
    assert_matches(reference, model.load_adapter(locate(tmp_path)))
    assert_matches(open_for_training(base)[0], model.base)


def rename_tensors(path, old, new, more):
    save_file({name.replace(old, new): tensor for name, tensor in load_file(path).items()} | more, path)


@pytest.mark.parametrize(
    "options",
    [{}, {"trainable_token_indices": IDS[:3]}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}],
)
def test_gemma_3n_runs_without_its_towers(base_of, tmp_path, options):
    """The files are those of the text model, moved to where the wrapper keeps them."""
    text = base_of("gemma3n_text")
    adapter = tmp_path / "adapter"
    reference = save_adapter(text, adapter, target_modules=["q_proj", "up_proj"], **options)
    tower_lora = {"base_model.model.model.audio_tower.q_proj.lora_A.weight": torch.ones(2, 2)}
    rename_tensors(adapter / "adapter_model.safetensors", "model.model.", "model.model.language_model.", tower_lora)
    base = shutil.copytree(text, tmp_path / "base")
    tower = {"model.vision_tower.timm_model.stem.weight": torch.ones(2, 2)}
    rename_tensors(base / "model.safetensors", "model.", "model.language_model.", tower)
    wrapper = {"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"]}
    wrapper["text_config"] = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(wrapper))
    assert_matches(reference, open_model(base).load_adapter(locate(adapter)))


def test_targets_whose_names_also_occur_in_a_tower(base_of, tmp_path):
    """PEFT cannot adapt the `up_proj` of Gemma 4's vision tower."""
    reference = save_adapter(base_of("gemma4"), tmp_path, target_modules=r".*language_model.*up_proj")
    edit_json(tmp_path / "adapter_config.json", target_modules=["up_proj"])
    assert_matches(reference, open_model(base_of("gemma4")).load_adapter(locate(tmp_path)))


def test_mxfp4_runs_as_floats_on_a_cpu(base_of, tmp_path):
    base = shutil.copytree(base_of("gpt_oss"), tmp_path / "base")
    reference, _ = open_for_training(base)
    stored = load_file(base / "model.safetensors")
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=torch.manual_seed(0))
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        reference.get_parameter(name).data = (levels[codes] * 2**-5).flatten(2).transpose(1, 2).contiguous()
    save_file(stored, base / "model.safetensors")
    edit_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_matches(reference, open_model(base, "auto").base)


def test_an_adapters_tensor_that_fits_nothing_is_named(base_of, tmp_path):
    save_adapter(base_of("qwen3_5"), tmp_path, "causal")
    stray = {"base_model.model.model.layers.7.mlp.up_proj.lora_A.weight": torch.ones(2, 64)}
    rename_tensors(tmp_path / "adapter_model.safetensors", "", "", stray)
    with pytest.raises(budwood.LoadError, match=r"holds .*layers\.7"):
        open_model(base_of("qwen3_5")).load_adapter(locate(tmp_path))


@pytest.mark.parametrize(("family", "through"), [("qwen3_5_moe", "causal"), ("gemma4/experts", "named")])
def test_greedy_text_with_n_and_beams(base_of, tmp_path, off_the_fast_path, family, through):
    reference = save_adapter(base_of(family), tmp_path, through)
    limits = {"max_new_tokens": 6, "eos_token_id": [EOS, END_OF_TURN]}
    with budwood.load(tmp_path, base=base_of(family)) as model:
        twins = model.generate(IDS, num_return_sequences=2, do_sample=True, top_k=1, seed=0, **limits)
        assert [one.token_ids for one in twins.sequences] == oracle.generate(reference, IDS, **limits) * 2
        beams = model.generate(IDS, num_beams=3, **limits)
        assert [beams.token_ids] == oracle.generate(reference, IDS, num_beams=3, **limits)


def test_kv_is_counted_layer_by_layer(base_of):
    keys_and_values = 2 * 4  # as float32
    assert open_model(base_of("gemma4/experts")).kv_bytes_per_token == keys_and_values * (2 * 16 + 1 * 48)
    assert open_model(base_of("gemma4")).kv_bytes_per_token == keys_and_values * (2 * 16 + 2 * 32)  # two layers share


def test_recurrent_state_takes_room(base_of):
    model = open_model(base_of("qwen3_5"))
    assert model.kv_bytes_per_token == 2 * 4 * 2 * 16  # of its one attention layer
    recurrent, convolution = 4 * 8 * 8, (2 * 2 * 8 + 4 * 8) * 4
    rounding = model.state_tokens * model.kv_bytes_per_token - 4 * (recurrent + convolution)
    assert 0 <= rounding <= model.kv_bytes_per_token

    runner = TorchRunner(context=100, kv_tokens=30, state_tokens=8)
    assert runner.context == 22
    assert runner.can_hold([7, 7]) and not runner.can_hold([7, 8])
    first, second = runner.open(model.base, ""), runner.open(model.base, "")
    assert first.reserve(7) and not second.reserve(8)
    first.free()
    assert second.reserve(22)
    with pytest.raises(BudwoodError, match="recurrent state"):
        TorchRunner(context=100, kv_tokens=8, state_tokens=8)


@pytest.mark.parametrize("family", ["mixtral", "llama4"])
def test_the_plan_for_experts_at_nf4(base_of, monkeypatch, family):
    model = open_model(base_of(family), "nf4")
    assert model.nbytes <= model.sizes["nf4"] < 1.05 * model.nbytes
    monkeypatch.setattr("budwood.fallback.model.available_memory", lambda: model.nbytes - 1)
    with pytest.raises(budwood.LoadError, match=r"needs .* as nf4"):
        open_model(base_of(family), "auto")


def test_digests_tell_apart_parameters_of_one_shape(base_of, tmp_path):
    """This model's experts are square, so one file fits either of their two matrices."""
    base = base_of("nemotron_h")
    save_adapter(base, tmp_path, target_modules=["q_proj"], target_parameters=["experts.up_proj"])
    model = open_model(base)
    up = model.load_adapter(locate(tmp_path))
    edit_json(tmp_path / "adapter_config.json", target_parameters=["experts.down_proj"])
    down = model.load_adapter(locate(tmp_path))
    assert oracle.kl(oracle.logits(up.module, IDS), oracle.logits(down.module, IDS)) > 1e-6
    assert up.digest != down.digest


def test_other_tasks_are_refused(base_of, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(base_of("mixtral")).save_pretrained(tmp_path / "judge")
    with pytest.raises(budwood.LoadError, match="is a MixtralForSequenceClassification, and budwood runs causal"):
        open_model(tmp_path / "judge")
    config = AutoConfig.for_model("bart", vocab_size=50, d_model=16, encoder_layers=1, decoder_layers=1)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path / "bart")
    with pytest.raises(budwood.LoadError, match="is an encoder-decoder model"):
        open_model(tmp_path / "bart")
