"""The tables that Python fills and kernels read. A field is an int64, often an address, unless it says otherwise."""

import numpy as np

BLOCK_ROWS = 8  # rows whose 8-bit activations are stored together
BLOCK_BYTES = (BLOCK_ROWS + 1) * 64  # one group of such a block: a line a row, then (correction, scale) pairs
SPAN = 256  # attention sums positions in spans that start at multiples of this, whatever the batch
BLOCK_QUERIES = 64  # queries that share one pass over a head's pages

FLOAT32, FLOAT16, BFLOAT16, INT8, NIBBLES = range(5)
KINDS = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16, "int8": INT8, "nf4": NIBBLES, "fp4": NIBBLES}
ACTIVATIONS = (None, "silu", "gelu_tanh", "gelu", "relu")


def _record(integers: str, floats: str = "") -> np.dtype:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


# The batch. `tables` are arrays of SLOT: one for the base, and one for each adapter.
ROWS = _record("count tables runs run_count blocks shrink_items rank_vectors low low_stride sources")
RUN = _record("first count table")  # consecutive rows of one adapter
SEQUENCES = _record("positions row_pages blocks block_count splits split_count pages kv page_bytes")
QUERY_BLOCK = _record("first count position pages parts")  # `parts` holds its spans, if they were split off
SPLIT = _record("block span")

# What a norm, or one part of a linear, uses for one adapter. The first part holds `down` for all.
SLOT = _record("matrix kind panel_bytes levels scale bias down rank_vectors up rank rank_offset", "unit")

# The arguments of each kernel. Strides are in bytes.
NORM = _record("rows slot x add out packed stride width centred", "epsilon")
PACK = _record("x packed stride groups")
SELECT = _record("rows x out stride")
LINEAR = _record(
    "rows slot adapter_kind x x_stride packed inputs groups second_part third_part"
    " out out_stride out_packed out_groups activation gated"
)
ANGLES = _record("sequences frequencies count out", "magnitude")
ATTENTION = _record(
    "rows sequences qkv qkv_stride keys_at values_at queries max_rows out out_stride kind layer_offset"
    " kv_heads group head_size padded_size window angles angle_count query_slot key_slot",
    "scale soft_cap epsilon",
)

# A step of the plan has `*count * width` items. Tickets number all items of all runs, and never go back.
STEP = _record("kernel arguments count width largest_claim overlaps first_ticket end_ticket")
POOL = np.dtype(
    {
        "names": ["next_ticket", "finished", "end_ticket", "steps", "step_count", "threads", "closing"],
        "formats": ["i8"] * 7,
        "offsets": [0, 128, 256, 264, 272, 280, 288],  # the two counters have cache lines of their own
        "itemsize": 384,
    }
)
