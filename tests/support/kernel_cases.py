"""A back end's operations against plain NumPy."""

import math
from itertools import zip_longest

import ml_dtypes  # noqa: F401  # gives NumPy bfloat16
import numpy as np

from budwood.backends.interface import Chunk, Matrix, PartPatch, Places
from budwood.backends.operations import Attention, Linear, Norm, Rotary
from budwood.checkpoints.quantize import FORMATS, MXFP4, STORED_INT8, UINT4, UINT4_IN_32, Quantized, pad_columns

KINDS = ("float32", "float16", "bfloat16", "int8", "nf4", "fp4")
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x.clip(0),
}


def frequencies(count):
    return (100.0 ** -np.linspace(0, 1, count)).astype(np.float32)


ATTENTION_CASES = {
    "grouped": Attention(heads=6, kv_heads=2, head_size=64, scale=0.125, rotary=Rotary(frequencies(32), 1.0)),
    "odd size, part rotary": Attention(
        heads=3, kv_heads=3, head_size=24, scale=0.2, rotary=Rotary(frequencies(8), 1.1)
    ),
    "window and cap": Attention(heads=2, kv_heads=1, head_size=80, scale=0.3, window=45, soft_cap=3.0),
}


def normal(random, *shape, spread=1.0):
    return random.normal(0, spread, shape).astype(np.float32)


def matrix(backend, weights, kind):
    """For the back end, and the values that it stands for."""
    stored = FORMATS[kind]
    if not stored.is_quantized:
        rounded = weights.astype(kind)
        return Matrix(stored, backend.pack(rounded), len(weights)), rounded.astype(np.float32)
    if stored == MXFP4:
        codes = random_mxfp4(weights.shape)
    elif stored in (UINT4, UINT4_IN_32, STORED_INT8):
        codes = random_integers(stored, weights.shape)
    else:
        codes = stored.quantize(weights)
    return Matrix(stored, backend.pack(codes), len(weights)), codes.dense()[:, : weights.shape[1]]


def random_mxfp4(shape):
    random = np.random.default_rng(1)
    codes = pad_columns(random.integers(0, 16, shape, np.uint8))
    exponents = random.integers(120, 124, (len(codes), codes.shape[1] // MXFP4.group), np.uint8)
    return Quantized(MXFP4, codes, exponents.view(MXFP4.scale_type))


def random_integers(stored, shape):
    """With every code and zero, -128 among them."""
    random = np.random.default_rng(1)
    codes = pad_columns(random.integers(0, 2**stored.bits, shape, np.uint8))
    groups = len(codes), codes.shape[1] // stored.group
    scales = random.uniform(-0.02, 0.02, groups).astype(np.float16)
    if stored.has_zeros:
        return Quantized(stored, codes, scales, random.integers(0, 16, groups, np.uint8))
    return Quantized(stored, codes.view(np.int8), scales * 8)


def linear_of(name, inputs, matrices, biases=()):
    """The site, and its weights as a patch."""
    parts = [PartPatch(matrix=matrix, bias=bias) for matrix, bias in zip_longest(matrices, biases)]
    return Linear(name, inputs, tuple(matrix.outputs for matrix in matrices)), {name: parts}


def allocate(program, pages):
    program.allocate_pages(pages * sum(program.state.page_bytes.values()))


def assert_close(actual, expected, share):
    """Each row's error is within a share of its length."""
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < share


def check_linear(backend, kind, activation, rounding=1e-5, quantised_rounding=0.025, inputs=200):
    """The CPU rounds the activations of a quantised matrix to 8 bits."""
    random = np.random.default_rng(0)
    outputs = 150
    exact = "float" in kind
    parts = [matrix(backend, normal(random, outputs, inputs, spread=0.1), kind) for _ in range(2 if activation else 1)]
    bias = normal(random, outputs)
    linear, base = linear_of("linear", inputs, [part for part, _ in parts], [bias])
    norm = Norm("norm", 1e-5, centred=bool(activation))
    norm_weights = PartPatch(scale=1 + normal(random, inputs, spread=0.2), bias=normal(random, inputs))
    base["norm"] = [norm_weights]
    program = backend.record(
        lambda ops: [ops.linear(ops.norm(ops.inputs(inputs), norm), linear, activation)], base, max_rows=64, exact=exact
    )
    allocate(program, 2)
    patches = [
        [
            PartPatch(normal(random, rank, inputs, spread=0.1), normal(random, outputs, rank, spread=0.2), scale)
            for _ in parts
        ]
        for rank, scale in ((3, None), (40, 1 + normal(random, outputs, spread=0.3)))
    ]
    tables = [program.prepare({"linear": patch}) for patch in patches]
    for counts in ([1, 0, 0], [0, 1, 1], [3, 9, 21], [2, 5, 0], [4, 2, 7]):
        x = normal(random, sum(counts), inputs) + 0.5
        chunks = [Chunk(Places([0], table), range(n)) for n, table in zip(counts, [None, *tables], strict=True) if n]
        actual = program.run(x, chunks)[0][:]
        if norm.centred:
            x = x - x.mean(axis=1, keepdims=True)
        x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5) * norm_weights.scale + norm_weights.bias
        results = [x @ dense.T for _, dense in parts]
        _base_rows, *adapted_rows, _none = np.split(np.arange(len(x)), np.cumsum(counts))
        for patch, rows in zip(patches, adapted_rows, strict=True):
            for result, part in zip(results, patch, strict=True):
                result[rows] += x[rows] @ part.down.T @ part.up.T
                if part.scale is not None:
                    result[rows] *= part.scale
        results[0] += bias
        expected = ACTIVATIONS[activation](results[0]) * results[1] if activation else results[0]
        assert_close(actual, expected, rounding if exact else quantised_rounding)
    program.close()


def in_bytes(x):
    """Each head's row as 8-bit codes, with one scale."""
    step = np.abs(x).max(axis=-1, keepdims=True) / 127
    return np.rint(x / step) * step


def _attend(attention, qkv, stored_in_bytes):
    size = attention.head_size
    count = len(qkv)
    q, k, v = (part.reshape(count, -1, size).astype(np.float64) for part in qkv_parts(attention, qkv))
    if rotary := attention.rotary:
        angles = np.arange(count)[:, None, None] * rotary.frequencies
        half = len(rotary.frequencies)
        for x in (q, k):
            turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles) * rotary.magnitude
            x[..., :half], x[..., half : 2 * half] = turned.real, turned.imag
    k = in_bytes(k) if "keys" in stored_in_bytes else k
    v = in_bytes(v) if "values" in stored_in_bytes else v
    k, v = (x.repeat(attention.heads // attention.kv_heads, axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * attention.scale
    scores = np.tanh(scores / attention.soft_cap) * attention.soft_cap if attention.soft_cap else scores
    back = np.arange(count)[:, None] - np.arange(count)
    weights = np.exp(scores) * ((back >= 0) & (back < (attention.window or count)))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(count, -1)


def qkv_parts(attention, qkv):
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    return np.split(qkv, [queries, queries + keys], axis=1)


def check_attention(backend, attention, exact, rounding=1e-4, length=600, stored_in_bytes=()):
    """Two sequences in scattered pages, in uneven chunks."""
    random = np.random.default_rng(0)
    width = (attention.heads + 2 * attention.kv_heads) * attention.head_size
    copies = tuple(
        matrix(backend, part.T, "float32")[0] for part in qkv_parts(attention, np.eye(width, dtype=np.float32))
    )
    split, base = linear_of("split", width, copies)
    program = backend.record(
        lambda ops: [ops.attention(ops.linear(ops.inputs(width), split), attention)], base, 256, exact
    )
    allocate(program, 40)
    inputs = normal(random, 2, length, width)
    pages = random.permutation(40).reshape(2, 20).tolist()
    outputs = [[], []]
    done = [0, 0]
    while min(done) < length:
        rows = [min(int(random.choice([1, 1, 5, 70, 128])), length - start) for start in done]
        chunks = [Chunk(Places(pages[i]), range(rows[i]), done[i]) for i in (0, 1) if rows[i]]
        result = program.run(np.concatenate([inputs[i, done[i] : done[i] + rows[i]] for i in (0, 1)]), chunks)[0]
        for i, part in enumerate(np.split(result[:].copy(), [rows[0]])):
            outputs[i].append(part)
            done[i] += rows[i]
    program.close()
    for qkv, parts in zip(inputs, outputs, strict=True):
        expected = _attend(attention, qkv, stored_in_bytes)
        assert_close(np.concatenate(parts), expected, rounding if exact else max(rounding, 0.005))
