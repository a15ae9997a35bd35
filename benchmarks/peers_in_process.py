"""The peers that are libraries. Each runs in its own environment, with no HTTP cost, and prints JSON."""

import json
import os
import sys
import time

from benchmarks.servers import memory
from benchmarks.workloads import STANDARD, Timing, summarise

STARTED = time.perf_counter()


def openvino(export, adapters, guesses, draft):
    """A batch takes one adapter, so requests are grouped by theirs: the best that a server could do with it."""
    import openvino_genai as genai

    files = [f"{adapters}/a{number}/adapter_model.safetensors" for number in range(8 if adapters else 0)]
    loaded = [genai.AdapterConfig(genai.Adapter(file), 2.0) for file in files]
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512
    options = ({"adapters": loaded[0]} if loaded else {}) | ({"prompt_lookup": True} if guesses and not draft else {})
    if draft:
        options["draft_model"] = genai.draft_model(draft, "CPU")
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":  # it would still choose bfloat16 and VNNI, and then fail
        options |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    pipeline = genai.ContinuousBatchingPipeline(export, scheduler, "CPU", options)
    tokenizer = pipeline.get_tokenizer()

    def generate(load, adapter, prompts):
        sampling = load.sampling | {"do_sample": True} if load.sampling["temperature"] else {}
        config = genai.GenerationConfig(max_new_tokens=load.new_tokens, **sampling)
        config.num_assistant_tokens = guesses
        if guesses and not draft:
            config.max_ngram_size = 3
        if loaded:
            config.adapters = loaded[adapter]
        inputs = [tokenizer.encode(prompt).input_ids for prompt in prompts]
        results = pipeline.generate(inputs, [config] * len(inputs))
        return [Timing(i.size, len(r.m_generation_ids[0]), None, 0) for i, r in zip(inputs, results, strict=True)]

    def batches(load, pairs):
        if load.clients == 1:
            return [(adapter, [prompt]) for adapter, prompt in pairs]
        groups = range(load.adapters if loaded else 1)
        return [(group, [prompt for adapter, prompt in pairs if adapter % len(groups) == group]) for group in groups]

    return generate, batches


def transformers(base, adapters):
    """A hand-written handler answers one request at a time, so one request gives its rate."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(base),
        AutoModelForCausalLM.from_pretrained(
            base, dtype=torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        ),
    )
    model = PeftModel.from_pretrained(model, f"{adapters}/a0") if adapters else model

    def generate(load, adapter, prompts):
        inputs, sampling = tokenizer(prompts, return_tensors="pt"), dict(load.sampling)
        least = load.new_tokens * sampling.pop("ignore_eos", False)
        sampling = sampling | {"do_sample": True} if sampling["temperature"] else {}
        length = inputs.input_ids.shape[1]
        output = model.generate(**inputs, **sampling, max_new_tokens=load.new_tokens, min_new_tokens=least)
        return [Timing(length, output.shape[1] - length, None, 0)]

    return generate, lambda load, pairs: [(0, [pairs[0][1]])]


def main(peer, arguments, names, runs):
    generate, batches = {"openvino": openvino, "transformers": transformers}[peer](*arguments)
    generate(STANDARD["grounded"]._replace(new_tokens=4), 0, ["Warm up."])
    report = {"start_seconds": time.perf_counter() - STARTED, "runs": {name: [] for name in names}}
    for run in runs:
        for name, load in ((name, STANDARD[name]) for name in names):
            started = time.perf_counter()
            timings = [timing for batch in batches(load, load.prompts(run)) for timing in generate(load, *batch)]
            report["runs"][name].append(summarise(load, timings, time.perf_counter() - started))
    print(json.dumps(report | {"peak_bytes": memory()}))


def openvino_logits(export, windows, target):
    import numpy as np
    import torch
    from optimum.intel import OVModelForCausalLM

    model = OVModelForCausalLM.from_pretrained(export)
    inputs = [torch.tensor([ids]) for ids in windows]
    np.save(target, [model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0].numpy() for ids in inputs])


if __name__ == "__main__":
    {"time": main, "logits": openvino_logits}[sys.argv[1]](*json.loads(sys.argv[2]))
