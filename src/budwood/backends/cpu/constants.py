"""The sizes, codes and names on which the kernels, the tiles and the Python that feeds them must agree."""

from budwood.backends.interface import PAGE_TOKENS
from budwood.checkpoints.quantize import GROUP, Format

FLOAT_BYTES = 4
HALF_BYTES = 2  # float16 and bfloat16
INT64_BYTES = 8
LARGEST_HALF = 65504.0  # of float16
CACHE_LINE_BYTES = 64
CURSOR_BYTES = 2 * CACHE_LINE_BYTES  # an int64 that threads write, with a gap: processors fetch lines in pairs

# How a matrix's values are stored. The kinds from INT8 on are quantised.
# SPLIT_NIBBLES have a scale for each half of a group, which is a power of two and takes one byte.
# DECODED_NIBBLES exist only in a thread's scratch: a panel of NIBBLES, with each code replaced by its level's byte.
FLOAT32, FLOAT16, BFLOAT16, INT8, NIBBLES, SPLIT_NIBBLES, DECODED_NIBBLES = range(7)
# These codes stand for themselves less a zero. The second kind has a scale and a zero for each half of a group.
ZERO_KINDS = NIBBLES_WITH_ZEROS, SPLIT_NIBBLES_WITH_ZEROS = 7, 8
FLOAT_KINDS = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16}
ACTIVATIONS = (None, "silu", "gelu_tanh", "gelu", "relu", "sigmoid")  # a kernel is given the index
SILU = ACTIVATIONS.index("silu")

# Activations are packed to int8 as [block of PACKED_ROWS rows][group of inputs]. Each holds its rows' codes, then a
# note for each row: an int32 that cancels `Isa.weight_offset` in the sum, and the float32 scale. Then come four bytes
# for each run of each row, which cancel `Isa.nibble_offset` there: an int32, or two int16 where sums are shorts.
PACKED_ROWS = 8  # a multiple of every `Isa.tile_rows`
NOTE_BYTES = 8
NOTE_SCALE_OFFSET = 4
RUN_INPUTS = 16
RUNS = GROUP // RUN_INPUTS
RUN_NOTE_BYTES = 4
PACKED_CODE_BYTES = PACKED_ROWS * GROUP
RUN_NOTES_OFFSET = PACKED_CODE_BYTES + PACKED_ROWS * NOTE_BYTES
PACKED_GROUP_BYTES = RUN_NOTES_OFFSET + PACKED_ROWS * RUNS * RUN_NOTE_BYTES

SHRINK_ROWS = 8  # that share one pass over an adapter's `down`
# That product is summed in slices of the inputs, which threads can share. They depend on the width alone.
SHRINK_SLICE_GROUPS = 8  # the fewest in a slice: less than a microsecond of work
MOST_SHRINK_SLICES = 8
DELTA_VECTORS = 4  # of values in one panel of a delta net's matrix; so a panel's width divides GROUP

# `activated_linear` keeps, for each row, one group of outputs from each of its two parts in the thread's scratch.
ACTIVATION_ROW_BYTES = 2 * GROUP * FLOAT_BYTES

SPAN_TOKENS = 256  # attention sums positions in spans that start at multiples of this, whatever the batch
BLOCK_QUERIES = 64  # queries that share one pass over a head's pages
TILE_QUERIES = 8  # queries whose scores over a span are held at once
SCORE_ROW_BYTES = SPAN_TOKENS * FLOAT_BYTES
SCORE_BYTES = TILE_QUERIES * SCORE_ROW_BYTES + CACHE_LINE_BYTES  # after the rows, a scale for each
PAGE_SCALE_BYTES = PAGE_TOKENS * FLOAT_BYTES  # where keys or values are codes: each position's scale
SUMMARY_BYTES = 2 * FLOAT_BYTES  # of a `records.Summary`
LOWEST_SCORE = -1e38  # stands for minus infinity, which would give NaN when subtracted from itself


def kind_of(stored: Format) -> int:
    if not stored.is_quantized:
        return FLOAT_KINDS[stored.name]
    if not stored.levels:
        return INT8
    if stored.has_zeros:
        return NIBBLES_WITH_ZEROS if stored.group == GROUP else SPLIT_NIBBLES_WITH_ZEROS
    return NIBBLES if stored.group == GROUP else SPLIT_NIBBLES


def value_bytes(kind: int) -> int:
    """For the kinds that are not quantised."""
    return FLOAT_BYTES if kind == FLOAT32 else HALF_BYTES


def partial_bytes(queries: int, padded_size: int) -> int:
    """A partial is attention over some positions: float32 [queries, padded_size], then a summary for each query."""
    return queries * (padded_size * FLOAT_BYTES + SUMMARY_BYTES)


def share_start(share: int, shares: int, items: int) -> int:
    """The first item of one of a step's shares."""
    return items * share // shares


def claim_size(items_left: int, largest_claim: int) -> int:
    """Half of what is left in a share, so that other threads can take the rest, and all end together."""
    return max(1, min(largest_claim, items_left // 2))


def symbol_of(name: str) -> str:
    """What a kernel or a tile is called in the object file."""
    return f"budwood_{name}"
