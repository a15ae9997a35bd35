"""Real models and real text."""

from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).parents[2]
PIRATE, TRIAGE = ROOT / "examples" / "pirate", ROOT / "examples" / "triage"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARED = ROOT.parent / "shared" / "real"  # publishers' files, which are not ours to copy. Tests skip without them.
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())  # Python's manual


def chat(text):
    return [{"role": "user", "content": text}]
