"""`budwood eval` beside a batched transformers + PEFT loop, and its memory as rows and checkpoints multiply.

Both sides work out each row's loss and greedy answer, for every checkpoint and for the base.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import fixtures
from benchmarks.servers import memory

TICKETS = Path(__file__).parents[1] / "examples" / "data" / "triage-held-out.jsonl"
NEW_TOKENS = 8  # random adapters never stop by themselves, so both sides write this many
PEER_BATCH_SIZE = 50
IGNORED = -100  # the label that the loss leaves out
# Memory needs many runs, so it takes a small base. Adapters of a high rank would show if they were kept.
SMALL_SHAPE = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": 256, "max_position_embeddings": 2048,
}  # fmt: skip
SMALL_CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
SMALL_RANK = 128
SMALL_KV_MEMORY = "16MB"  # the prefix cache grows up to this, by design


def write_rows(path, count):
    """Short tickets, no two alike, each with its team as the answer."""
    chats = [json.loads(line)["messages"] for line in TICKETS.read_text().splitlines()]
    numbers = random.Random(0).sample(range(100_000), count)
    with path.open("w") as file:
        for index, number in enumerate(numbers):
            question, answer = chats[index % len(chats)]
            prompt = [question | {"content": f"{question['content']} (#{number})"}]
            completion = [answer | {"content": json.loads(answer["content"])["team"]}]
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)


def as_training_run(folder, adapters, count):
    folder.mkdir()
    for number in range(count):
        (folder / f"checkpoint-{100 * (number + 1)}").symlink_to(adapters / f"a{number}")


def with_budwood(run, data, options):
    started = time.perf_counter()
    import budwood

    evaluation = budwood.evaluate(run, data, max_new_tokens=NEW_TOKENS, **options)
    assert not evaluation.failed_rows and not any(one.error or one.same_as for one in evaluation.candidates)
    losses = {one.name: one.scores["loss"] for one in evaluation.candidates}
    return {"seconds": time.perf_counter() - started, "peak_bytes": memory(), "losses": losses}


def with_peft(base, run, data, options):
    """The base is loaded once, and rows are sorted by length. Every candidate costs the same, so few need to run."""
    started = time.perf_counter()
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if options["threads"]:
        torch.set_num_threads(options["threads"])
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(base, padding_side="left")
    pairs = []
    for row in map(json.loads, Path(data).read_text().splitlines()):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        pairs.append((prompt, [*tokenizer.encode(row["completion"][0]["content"]), tokenizer.eos_token_id]))
    pairs.sort(key=lambda pair: len(pair[0]))
    batches = [pairs[start : start + PEER_BATCH_SIZE] for start in range(0, len(pairs), PEER_BATCH_SIZE)]
    setup_seconds = time.perf_counter() - started

    checkpoints = sorted(Path(run).iterdir(), key=lambda path: int(path.name.removeprefix("checkpoint-")))
    losses = {}
    for checkpoint in checkpoints[: options["timed"]]:
        tuned = PeftModel.from_pretrained(model, checkpoint).eval()
        with torch.inference_mode():
            summed_loss = sum(_score_batch(tuned, tokenizer, batch) for batch in batches)
        losses[checkpoint.name] = summed_loss / sum(len(answer) for _, answer in pairs)
        model = tuned.unload()
    each_seconds = (time.perf_counter() - started - setup_seconds) / len(losses)
    return {"seconds": setup_seconds + each_seconds * (len(checkpoints) + 1), "peak_bytes": memory(), "losses": losses}


def _score_batch(model, tokenizer, pairs):
    """Generates the answers, and gives the references' summed loss."""
    import torch

    prompts = tokenizer.pad({"input_ids": [prompt for prompt, _ in pairs]}, return_tensors="pt")
    tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=NEW_TOKENS, do_sample=False))
    whole = tokenizer.pad({"input_ids": [prompt + answer[:-1] for prompt, answer in pairs]}, return_tensors="pt")
    longest = max(len(answer) for _, answer in pairs)
    labels = torch.tensor([[IGNORED] * (longest - len(answer)) + answer for _, answer in pairs])
    positions = (whole.attention_mask.cumsum(1) - 1).clamp(min=0)
    logits = model(**whole, position_ids=positions, logits_to_keep=longest, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="sum").item()


SIDES = {"budwood": with_budwood, "peft": with_peft}


def in_own_process(side, *arguments):
    command = [sys.executable, "-m", __spec__.name, "--side", side, json.dumps(arguments, default=str)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def compare_times(work, chosen):
    base = fixtures.MODELS[chosen.model]
    run = work / "run"
    data = work / "rows.jsonl"
    as_training_run(run, fixtures.adapters(base, count=chosen.checkpoints), chosen.checkpoints)
    write_rows(data, chosen.rows)
    options = {"quantize": chosen.quantize, "threads": chosen.threads}
    in_own_process("budwood", run / "checkpoint-100", data, options | {"limit": 1})  # prepares the cached weights
    ours = in_own_process("budwood", run, data, options)
    theirs = in_own_process("peft", base, run, data, {"timed": chosen.peer_checkpoints, "threads": chosen.threads})

    print(f"{chosen.checkpoints} checkpoints and the base, {chosen.rows} rows, {chosen.model}")
    peer = f"transformers + PEFT, scaled from {len(theirs['losses'])} of the checkpoints"
    for name, side in ((f"budwood, {chosen.quantize}", ours), (peer, theirs)):
        loss = side["losses"]["checkpoint-100"]
        print(f"  {name}: {side['seconds']:.0f} s, {side['peak_bytes'] / 1e9:.2f} GB, first loss {loss:.3f}")
    print(f"  budwood takes {ours['seconds'] / theirs['seconds']:.2f} of the time", flush=True)


def compare_memory(work, chosen):
    base = fixtures.random_llama("llama-small", SMALL_SHAPE)
    (base / "chat_template.jinja").write_text(SMALL_CHAT_TEMPLATE)
    adapters = fixtures.adapters(base, count=10 * chosen.checkpoints, rank=SMALL_RANK)
    options = {"quantize": chosen.quantize, "threads": chosen.threads, "kv_memory": SMALL_KV_MEMORY}
    factors = [(1, 1), (1, 10), (10, 1), *([(10, 10)] if chosen.both_tenfold else [])]
    print("Peak memory, on a small random base")
    for checkpoints_factor, rows_factor in factors:
        checkpoints = checkpoints_factor * chosen.checkpoints
        rows = rows_factor * chosen.rows
        run = work / f"run-{checkpoints}-{rows}"
        as_training_run(run, adapters, checkpoints)
        write_rows(run / "rows.jsonl", rows)
        if checkpoints_factor == rows_factor == 1:
            in_own_process("budwood", run, run / "rows.jsonl", options | {"limit": 1})
        peak_bytes = in_own_process("budwood", run, run / "rows.jsonl", options)["peak_bytes"]
        print(f"  {checkpoints} checkpoints, {rows} rows: {peak_bytes / 1e6:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "memory"])
    parser.add_argument("--model", choices=fixtures.MODELS, default="360M")
    parser.add_argument("--checkpoints", type=int, default=10)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--peer-checkpoints", type=int, default=1, help="how many the peer runs; its time is scaled")
    parser.add_argument("--both-tenfold", action="store_true", help="also ten times the rows and checkpoints at once")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.side:
        side, arguments = chosen.side
        print(json.dumps(SIDES[side](*json.loads(arguments))))
        return
    with tempfile.TemporaryDirectory() as work:
        if chosen.only != "memory":
            compare_times(Path(work), chosen)
        if chosen.only != "time":
            compare_memory(Path(work), chosen)


if __name__ == "__main__":
    main()
