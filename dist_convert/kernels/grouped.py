"""The fused loops behind every scheme: peaks, scales, codes and packing, one row at a time while it is in cache."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dist_convert.kernels.compiler import kernel
from dist_convert.kernels.floats import INFINITY, MAGNITUDE, ZERO, peak_bits
from dist_convert.kernels.formulas import Formula
from dist_convert.kernels.primitives import from_bits, narrow, run_fill, run_peak, widen

SIGN = np.int32(-(2**31))
ALL = np.int32(-1)


def codes_per_word(bits: int) -> int:
    """Codes are packed from the lowest bits up: ten 3-bit codes in 4 bytes, or two 4-bit codes in one."""
    return {3: 10, 4: 2}.get(bits, 1)


@functools.cache
def quantizer(formula: Formula, bits: int, group: int, block_rows: int, asymmetric: bool) -> Callable[..., bool]:
    """Builds the loop for one scheme. A `group` of 0 is a whole row. The loop returns whether all was finite."""
    scale_of, code_of = formula.scale, formula.code
    per_word = codes_per_word(bits)
    packs = per_word > 1
    keep = ALL if asymmetric else MAGNITUDE

    def quantize(
        weights: Any, tensor_scale: Any, words: Any, scales: Any, zeros: Any,
        highs: Any, lows: Any, factors: Any, spread_factors: Any, spread_zeros: Any, codes: Any,
    ) -> bool:  # fmt: skip
        rows, columns = weights.shape
        like = weights[0, 0]
        for block in range(scales.shape[0]):
            top, bottom = block * block_rows, min((block + 1) * block_rows, rows)
            for g in range(highs.size):
                highs[g] = lows[g] = 0
            for r in range(top, bottom):
                row, whole = weights[r], 0
                if group:
                    whole = columns // group
                    for g in range(whole):
                        highs[g] = max(highs[g], run_peak(row, g * group, group, ZERO, keep))
                        if asymmetric:
                            lows[g] = max(lows[g], run_peak(row, g * group, group, SIGN, keep))
                if whole < highs.size:
                    highs[whole] = max(highs[whole], peak_bits(row[whole * group :], ZERO, keep))
                    if asymmetric:
                        lows[whole] = max(lows[whole], peak_bits(row[whole * group :], SIGN, keep))

            overflows = False
            for g in range(highs.size):
                stored, factor, zero = scale_of(from_bits(highs[g]), from_bits(lows[g]), tensor_scale, like)
                overflows |= (highs[g] >= INFINITY) | (lows[g] >= INFINITY)
                scales[block, g] = narrow(stored, scales[0, 0])
                factors[g] = factor
                if asymmetric:
                    zeros[block, g] = zero
            if overflows:
                return False
            if group:
                for g in range(highs.size):
                    run_fill(spread_factors, g * group, group, factors[g])
                    if asymmetric:
                        run_fill(spread_zeros, g * group, group, zeros[block, g])

            row_factor, row_zero = factors[0], zeros[block, 0]
            for r in range(top, bottom):
                row, packed = weights[r], words[r]
                out = codes if packs else packed
                for i in range(columns):
                    factor = spread_factors[i] if group else row_factor
                    zero = spread_zeros[i] if group else row_zero
                    out[i] = code_of(widen(row[i]), factor, zero, like)
                if packs:
                    for w in range(packed.size):
                        word = 0
                        for k in range(per_word):
                            word |= codes[np.uint64(w * per_word + k)] << (bits * k)
                        packed[w] = word
        return True

    return kernel(quantize)


@functools.cache
def dequantizer(formula: Formula, bits: int, group: int, block_rows: int) -> Callable[..., None]:
    value_of = formula.value
    per_word = codes_per_word(bits)
    packs = per_word > 1

    def dequantize(
        words: Any, steps: Any, zeros: Any, out: Any, spread_steps: Any, spread_zeros: Any, codes: Any
    ) -> None:
        like = out[0, 0]
        for r in range(out.shape[0]):
            block, row, packed = r // block_rows, out[r], words[r]
            if group:  # noqa: SIM102  (numba prunes only a plain condition)
                if r % block_rows == 0:
                    for g in range(steps.shape[1]):
                        run_fill(spread_steps, g * group, group, steps[block, g])
                        run_fill(spread_zeros, g * group, group, zeros[block, g])
            if packs:
                for w in range(packed.size):
                    for k in range(per_word):
                        codes[np.uint64(w * per_word + k)] = (packed[w] >> (bits * k)) & ((1 << bits) - 1)
            unpacked = codes if packs else packed
            row_step, row_zero = steps[block, 0], zeros[block, 0]
            for i in range(row.size):
                step = spread_steps[i] if group else row_step
                zero = spread_zeros[i] if group else row_zero
                row[i] = narrow((value_of(unpacked[i]) - zero) * step, like)

    return kernel(dequantize)
