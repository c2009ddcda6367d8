"""What the fused kernel runs on the device. Triton comes with torch's CUDA builds.

Sizes are plain arguments, so neither a new forest nor a new model compiles anything. Only the
upper-case constants and the dtype do.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _capped(values: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(values / cap). Near 0, a series keeps the digits that the quotient would lose."""
    x = values / cap
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
    quotient = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
    return cap * tl.where(square < 0.04, series, quotient)


@triton.jit(do_not_specialize=["query_count", "key_count", "heads", "key_heads"])
def attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    first_viewer: tl.tensor,
    stop_viewer: tl.tensor,
    key_depth: tl.tensor,
    earliest_depth: tl.tensor,
    block_edges: tl.tensor,
    key_blocks: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    heads: tl.tensor,
    key_heads: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_VALUE_WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """One head of a few queries, with a running softmax over the blocks of keys that they see."""
    # Neighbouring programs take the same queries, so that they find their keys in the L2 cache.
    head, first_row = tl.program_id(0) % heads, tl.program_id(0) // heads * QUERIES
    key_head = head // (heads // key_heads)
    rows = first_row + tl.arange(0, QUERIES)
    real_rows = rows < query_count
    row_heads = rows.to(tl.int64)[:, None] * heads + head
    across = tl.arange(0, PADDED_WIDTH)[None, :]
    value_across = tl.arange(0, PADDED_VALUE_WIDTH)[None, :]
    queries = tl.load(query + row_heads * WIDTH + across, real_rows[:, None] & (across < WIDTH), 0)
    earliest = tl.load(earliest_depth + rows, real_rows, 0)

    # A sink is a key with a fixed score and no value, so the softmax simply starts from it.
    peak = tl.zeros([QUERIES], tl.float32) + tl.load(sinks + head) * _LOG2_E
    total = tl.full([QUERIES], 1, tl.float32)
    mixed = tl.zeros([QUERIES, PADDED_VALUE_WIDTH], tl.float32)

    STEPS: tl.constexpr = KEY_BLOCK // KEYS
    blocks = key_blocks + first_row // QUERY_BLOCK * tl.cdiv(key_count, KEY_BLOCK)
    edges = block_edges + first_row // QUERY_BLOCK * 3
    for MASKED in tl.static_range(2):  # first the blocks that every query sees whole
        for step in range(tl.load(edges + MASKED) * STEPS, tl.load(edges + MASKED + 1) * STEPS):
            start = tl.load(blocks + step // STEPS) * KEY_BLOCK + step % STEPS * KEYS
            columns = start + tl.arange(0, KEYS)
            real = columns[:, None] < key_count
            column_heads = columns.to(tl.int64)[:, None] * key_heads + key_head
            keys = tl.load(key + column_heads * WIDTH + across, real & (across < WIDTH), 0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if CAPPED:
                scores = _capped(scores * scale, cap) * _LOG2_E
            else:
                scores *= scale * _LOG2_E
            if MASKED:
                seen = tl.load(first_viewer + columns)[None, :] <= rows[:, None]
                seen &= rows[:, None] < tl.load(stop_viewer + columns)[None, :]
                seen &= earliest[:, None] <= tl.load(key_depth + columns)[None, :]
                scores = tl.where(seen, scores, -float("inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
            peak, total = new_peak, total * fade + tl.sum(weights, 1)
            places = value + column_heads * VALUE_WIDTH + value_across
            values = tl.load(places, real & (value_across < VALUE_WIDTH), 0)
            mixed *= fade[:, None]
            mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")

    tl.store(
        output + row_heads * VALUE_WIDTH + value_across,
        (mixed / total[:, None]).to(output.dtype.element_ty),
        real_rows[:, None] & (value_across < VALUE_WIDTH),
    )


@triton.jit(do_not_specialize=["row_count", "vocabulary"])
def reduce_logits(
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    tops: tl.tensor,
    row_count: tl.tensor,
    vocabulary: tl.tensor,
    hidden: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One tile of float32 logits, of which each row leaves its peak, top token and sum of exps."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row_starts = states + tl.minimum(rows, row_count - 1).to(tl.int64)[:, None] * hidden
    token_starts = weight + tl.minimum(tokens, vocabulary - 1).to(tl.int64)[None, :] * hidden
    logits = tl.zeros([ROWS, TOKENS], tl.float32)
    for start in range(0, hidden, STEP):
        across = start + tl.arange(0, STEP)
        left = tl.load(row_starts + across[None, :], across[None, :] < hidden, 0)
        right = tl.load(token_starts + across[:, None], across[:, None] < hidden, 0)
        logits = tl.dot(left, right, logits, input_precision="ieee")
    if BIASED:
        logits += tl.load(bias + tokens, tokens < vocabulary, 0).to(tl.float32)[None, :]
    logits *= scale
    if CAPPED:
        logits = _capped(logits, cap)
    logits = tl.where(tokens[None, :] < vocabulary, logits, -float("inf"))

    peak = tl.max(logits, 1)
    top = tl.min(tl.where(logits == peak[:, None], tokens[None, :], vocabulary), 1)
    places, real = tl.program_id(1) * row_count + rows, rows < row_count
    tl.store(peaks + places, peak, real)
    tl.store(sums + places, tl.sum(tl.exp(logits - peak[:, None]), 1), real)
    tl.store(tops + places, top, real)


@triton.jit(do_not_specialize=["read_count"])
def pick_logits(
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    read_rows: tl.tensor,
    read_targets: tl.tensor,
    picked: tl.tensor,
    read_count: tl.tensor,
    hidden: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    PICKS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The float32 logit of each of a few targets, after its row."""
    reads = tl.program_id(0) * PICKS + tl.arange(0, PICKS)
    real = reads < read_count
    rows, targets = tl.load(read_rows + reads, real, 0), tl.load(read_targets + reads, real, 0)
    products = tl.zeros([PICKS, STEP], tl.float32)
    for start in range(0, hidden, STEP):
        across = start + tl.arange(0, STEP)[None, :]
        left = tl.load(states + rows[:, None] * hidden + across, across < hidden, 0)
        right = tl.load(weight + targets[:, None] * hidden + across, across < hidden, 0)
        products += left.to(tl.float32) * right.to(tl.float32)
    logits = tl.sum(products, 1)
    if BIASED:
        logits += tl.load(bias + targets).to(tl.float32)
    logits *= scale
    if CAPPED:
        logits = _capped(logits, cap)
    tl.store(picked + reads, logits, real)
