"""What the benchmarks run on. It is made once, in a folder outside the repository."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from budwood.checkpoints.description import describe
from budwood.checkpoints.locate import locate
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import HEAD, Architecture

WORK = Path(os.environ.get("BUDWOOD_BENCHMARKS") or Path.home() / ".cache" / "budwood-benchmarks")
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192,
}  # fmt: skip


def adapters(base, count=8, rank=16, dora=False):
    """A folder of adapters a0, a1, ... on every linear layer. They are random, but leave text readable."""
    folder = WORK / "adapters" / f"{Path(base).name}-{count}x{rank}{'-dora' * dora}"
    if not (folder / f"a{count - 1}" / "adapter_config.json").exists():
        source = locate(base)
        shapes = dict(Architecture(describe(source).config, str(base)).projections)
        del shapes[HEAD]
        for index in range(count):
            _write_adapter(folder / f"a{index}", source, shapes, rank, dora, np.random.default_rng(index))
    return folder


def _write_adapter(folder, source, shapes, rank, dora, random):
    tensors, stored = {}, Tensors(source)
    for module, shape in shapes.items():
        name = f"base_model.model.model.{module}"
        tensors[f"{name}.lora_A.weight"] = random.normal(0, shape.inputs**-0.5, (rank, shape.inputs))
        tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.04 * rank**-0.5, (shape.outputs, rank))
        if dora:
            weight = stored.read(f"model.{module}.weight").astype(np.float32)
            tensors[f"{name}.lora_magnitude_vector"] = np.linalg.norm(weight, axis=1)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: values.astype(np.float32) for name, values in tensors.items()}, folder / "adapter_model.safetensors"
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "target_modules": sorted({module.rpartition(".")[2] for module in shapes}),
        "r": rank,
        "lora_alpha": 2 * rank,
        "use_dora": dora,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))


def random_llama(name="llama-8b-shape", sizes=LLAMA_8B):
    """Random weights and a tokenizer of bytes, made offline. Llama-3-8B's sizes take 16 GB of files."""
    folder = WORK / name
    if not (index := folder / "model.safetensors.index.json").exists():
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers
        from transformers import LlamaConfig, PreTrainedTokenizerFast

        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        LlamaConfig(**sizes).save_pretrained(folder)
        shapes = Architecture(describe(locate(folder)).config, name)
        noise = np.random.default_rng(0).normal(0, 0.02, 2**22 + 1).astype("bfloat16")
        wanted = {module: (p.outputs, p.inputs) for module, p in shapes.projections.items()}
        wanted |= {"embed_tokens": wanted[HEAD]} | {module: (width,) for module, width in shapes.norms.items()}
        files = {}
        for module, shape in wanted.items():
            files[key := f"{'model.' * (module != HEAD)}{module}.weight"] = f"{module}.safetensors"
            save_file({key: np.resize(noise, shape)}, folder / files[key])
        index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
