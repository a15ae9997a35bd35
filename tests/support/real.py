"""Real models and real text."""

from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).parents[2]
PIRATE, TRIAGE = ROOT / "examples" / "pirate", ROOT / "examples" / "triage"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())  # Python's manual


def chat(text):
    return [{"role": "user", "content": text}]
