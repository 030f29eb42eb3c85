"""A Triton kernel that applies the best transposable 2:4 mask, the same as asp/masks/two_d.py.

The mask keeps 2 entries in each row and column of every 4x4 tile. Of the 90 such patterns, the
kernel picks the one with the largest sum of magnitudes.

Each thread handles one tile. Magnitudes are converted to integers, so that their sums are exact.
The low 12 bits of a sum record which pair of columns each row keeps, in 3 bits a row. Those bits
identify the winning pattern, and they also break ties.
"""

# Triton reads annotations as its own types, so the helpers' tuples have none.
# mypy: ignore-errors

import itertools

import triton
import triton.language as tl

# The six pairs of columns that a row can keep.
_PAIRS = ((2, 3), (1, 3), (1, 2), (0, 3), (0, 2), (0, 1))
# The 90 patterns that keep each column twice, as an index into _PAIRS for each of the four rows.
_PATTERNS = tl.constexpr(
    tuple(
        pairs
        for pairs in itertools.product(range(6), repeat=4)
        if sorted(column for pair in pairs for column in _PAIRS[pair]) == [0, 0, 1, 1, 2, 2, 3, 3]
    )
)


# Returns the magnitude as a float64. NaN and inf count as the largest finite float32.
@triton.jit
def _score(value):
    bits = value.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.minimum(bits, 0x7F7FFFFF).to(tl.float32, bitcast=True).to(tl.float64)


# Returns the sum of each of _PAIRS in one row of a tile, with the pair's index stored at bit SHIFT.
# `values` are the row's four entries, whose magnitudes are multiplied by `scale` and rounded up.
@triton.jit
def _pair_totals(values, scale, SHIFT: tl.constexpr):
    a = tl.ceil(_score(values[0]) * scale).to(tl.int64) << 12
    b = tl.ceil(_score(values[1]) * scale).to(tl.int64) << 12
    c = tl.ceil(_score(values[2]) * scale).to(tl.int64) << 12
    d = tl.ceil(_score(values[3]) * scale).to(tl.int64) << 12
    return (
        c + d,
        b + d + (1 << SHIFT),
        b + c + (2 << SHIFT),
        a + d + (3 << SHIFT),
        a + c + (4 << SHIFT),
        a + b + (5 << SHIFT),
    )


# Loads the four entries of one row of a tile. Those outside the matrix are zero.
@triton.jit
def _load_row(source, row, left, rows, columns):
    start = source + row * columns + left
    return (
        tl.load(start, (row < rows) & (left < columns), 0.0),
        tl.load(start + 1, (row < rows) & (left + 1 < columns), 0.0),
        tl.load(start + 2, (row < rows) & (left + 2 < columns), 0.0),
        tl.load(start + 3, (row < rows) & (left + 3 < columns), 0.0),
    )


# Writes the masked `source` to `result`. Both are row-major. Each program handles TILES tiles.
@triton.jit
def keep_best(source, result, rows, columns, TILES: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64) * TILES + tl.arange(0, TILES)
    across = (columns + 3) // 4
    top, left = tile // across * 4, tile % across * 4
    values = (
        _load_row(source, top, left, rows, columns),
        _load_row(source, top + 1, left, rows, columns),
        _load_row(source, top + 2, left, rows, columns),
        _load_row(source, top + 3, left, rows, columns),
    )
    largest = _score(values[0][0])
    for i in tl.static_range(1, 16):
        largest = tl.maximum(largest, _score(values[i // 4][i % 4]))
    # Build a power of two that scales the largest magnitude to about 2^41. A float64 has its
    # exponent at bit 52, biased by 1023. The lower bound keeps the scale finite for an all-zero
    # tile.
    exponent = tl.maximum(largest.to(tl.int64, bitcast=True) >> 52, 512)
    scale = ((2 * 1023 + 41 - exponent) << 52).to(tl.float64, bitcast=True)
    first = _pair_totals(values[0], scale, 9)
    second = _pair_totals(values[1], scale, 6)
    third = _pair_totals(values[2], scale, 3)
    fourth = _pair_totals(values[3], scale, 0)
    best = tl.zeros([TILES], tl.int64)
    for i in tl.static_range(90):
        upper = first[_PATTERNS[i][0]] + second[_PATTERNS[i][1]]
        lower = third[_PATTERNS[i][2]] + fourth[_PATTERNS[i][3]]
        best = tl.maximum(best, upper + lower)
    for i in tl.static_range(16):
        pair = (best >> (9 - i // 4 * 3) & 7).to(tl.int32)
        # Each hexadecimal digit of the constant is the column bitmask of one entry of _PAIRS.
        is_kept = (tl.full([TILES], 0x3596AC, tl.int32) >> (4 * pair + i % 4) & 1) != 0
        row, column, value = top + i // 4, left + i % 4, values[i // 4][i % 4]
        kept = tl.where(is_kept, value, tl.zeros_like(value))
        tl.store(result + row * columns + column, kept, (row < rows) & (column < columns))
