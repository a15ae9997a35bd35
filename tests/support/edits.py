"""Changes to saved checkpoints."""

import json

from safetensors.numpy import load_file, save_file


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = load_file(path)
    change(tensors)
    save_file(tensors, path)
