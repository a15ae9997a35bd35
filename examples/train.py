"""Train an example adapter with PEFT: `python examples/train.py pirate` (or `triage`)."""

import json
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPOCHS = 8
BATCH_SIZE = 4
IGNORED = -100  # the label that transformers leaves out of the loss
HERE = Path(__file__).parent


def encode(tokenizer, messages):
    """Token ids, and labels that cover the answer alone."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(messages[-1]["content"]), tokenizer.eos_token_id]
    return torch.tensor(prompt + answer), torch.tensor([IGNORED] * len(prompt) + answer)


def main(name):
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    lines = (HERE / "data" / f"{name}.jsonl").read_text().splitlines()
    examples = [encode(tokenizer, json.loads(line)["messages"]) for line in lines]

    targets = ["q_proj", "v_proj", "o_proj", "down_proj"]
    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=targets)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    steps = EPOCHS * len(examples) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)

    pad = torch.nn.utils.rnn.pad_sequence
    for epoch in range(EPOCHS):
        random.shuffle(examples)
        for start in range(0, len(examples), BATCH_SIZE):
            ids, labels = zip(*examples[start : start + BATCH_SIZE], strict=True)
            loss = model(pad(ids, True), labels=pad(labels, True, IGNORED)).loss
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

    model.half().save_pretrained(HERE / name)
    (HERE / name / "README.md").unlink()  # PEFT's blank model card


if __name__ == "__main__":
    main(sys.argv[1])
