"""Does for the emulated tests what needs PyTorch, or need not be emulated. It runs on the real processor.

Each request is a pickle of a function's name and its arguments, and each answer a pickle of the result.
"""

import os
import pickle
import sys
from contextlib import redirect_stdout
from pathlib import Path

from support import oracle
from support.tiny import WITH_EXPERTS, Workshop

from budwood.backends.cpu import library
from budwood.checkpoints.description import describe
from budwood.checkpoints.locate import locate

workshop = Workshop(Path(os.environ["ARM_FOLDER"], "tiny"))


def families_with_experts():
    return WITH_EXPERTS


def base(*arguments):
    folder = workshop.base(*arguments)
    describe(locate(folder))  # into the cache that both sides use
    return folder


def adapter(*arguments):
    return workshop.adapter(*arguments)


def expected_logits(base_folder, adapter_folder, ids):
    return oracle.logits(oracle.reference(base_folder, adapter_folder), ids)


def divergence(expected, actual):
    return oracle.kl(expected, actual)


def compile_for(triple, isa):
    library.triple_of = lambda _: triple
    from budwood.backends.cpu.compiler import compile_object

    return compile_object(isa)


while sys.stdin.buffer.peek():
    name, arguments = pickle.load(sys.stdin.buffer)
    with redirect_stdout(sys.stderr):
        result = globals()[name](*arguments)
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.flush()
