"""Rotations that cost n log n: random signs, a Hadamard transform, and a small dense factor."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from dist_convert.kernels.compiler import inlined, kernel
from dist_convert.kernels.dtypes import FLOAT32, Array

Kind = Literal["hadamard", "random-hadamard", "random-matrix"]
STRIP = 64
"""Columns that are transformed together when a rotation mixes rows."""


class Factors(NamedTuple):
    """The matrix P diag(before) (dense kron Sylvester(power)) diag(after) P^T, for a permutation P."""

    before: Array
    dense: Array
    power: int
    after: Array
    order: Array | None


@dataclass(frozen=True)
class Rotation:
    """A square matrix, named by how it is drawn, so that every worker builds the same one."""

    kind: Kind
    size: int
    seed: tuple[int, ...]
    permuted: bool = False
    inverted: bool = False
    transposed: bool = False

    @property
    def dense_size(self) -> int:
        return self.size if self.kind == "random-matrix" else self.size // (self.size & -self.size)

    def inverse(self) -> "Rotation":
        return replace(self, inverted=not self.inverted)

    def transpose(self) -> "Rotation":
        return replace(self, transposed=not self.transposed)


@functools.lru_cache(maxsize=16)
def factors(rotation: Rotation) -> Factors:
    random = np.random.RandomState([*rotation.seed, rotation.size])
    size, side = rotation.size, rotation.dense_size
    power = size // side
    before, after = np.ones(size), np.full(size, power**-0.5)
    if rotation.kind == "random-matrix":
        dense = random.uniform(size=(side, side)).astype(FLOAT32).astype(float)
        dense, flipped = np.linalg.inv(dense) if rotation.inverted else dense, rotation.transposed
    else:
        dense, flipped = _even_orthogonal(side), rotation.transposed != rotation.inverted
        if rotation.kind == "random-hadamard":
            before = random.choice([-1.0, 1.0], size)
    if flipped:
        before, dense, after = after, dense.T, before
    order = random.permutation(size) if rotation.permuted else None
    return Factors(before.astype(FLOAT32), dense.astype(FLOAT32), power, after.astype(FLOAT32), order)


def _even_orthogonal(size: int) -> Array:
    """The Hartley matrix: it exists in every size and, like Hadamard's, spreads each input over all outputs."""
    angles = 2 * np.pi / size * (np.outer(np.arange(size), np.arange(size)) % size)
    return np.asarray((np.cos(angles) + np.sin(angles)) / np.sqrt(size))


@inlined
def _four_point(a: Any, b: Any, c: Any, d: Any) -> Any:
    return (a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)


@kernel
def _hadamard_runs(runs: Any, before: Any, after: Any, out: Any, front: Any, back: Any) -> None:
    # Every pass reads neighbours and writes far apart (Pease's form), so even the first ones vectorise.
    length = runs.shape[1]
    half, quarter = np.uint64(length // 2), np.uint64(length // 4)
    for r in range(runs.shape[0]):
        run, result, scale_in, scale_out = runs[r], out[r], before[r % len(before)], after[r % len(after)]
        for i in range(length):
            front[i] = run[i] * scale_in[i]
        left = length
        while left >= 4:
            for j in range(length // 4):
                at, to = np.uint64(4 * j), np.uint64(j)
                back[to], back[to + quarter], back[to + half], back[to + half + quarter] = _four_point(
                    front[at], front[at + np.uint64(1)], front[at + np.uint64(2)], front[at + np.uint64(3)]
                )
            front, back, left = back, front, left // 4
        if left == 2:
            for j in range(length // 2):
                a, b = front[np.uint64(2 * j)], front[np.uint64(2 * j + 1)]
                back[j], back[np.uint64(j) + half] = a + b, a - b
            front, back = back, front
        for i in range(length):
            result[i] = front[i] * scale_out[i]


@kernel
def _hadamard_across_rows(block: Any, before: Any, after: Any, strip: Any) -> None:
    rows, columns = block.shape
    for first in range(0, columns, STRIP):
        width = min(STRIP, columns - first)
        for r in range(rows):
            line, source, scale = strip[r * STRIP :], block[r, first:], before[r]
            for i in range(width):
                line[i] = source[i] * scale
        span = STRIP
        while 4 * span <= strip.size:
            for base in range(0, strip.size, 4 * span):
                a, b = strip[base:], strip[base + span :]
                c, d = strip[base + 2 * span :], strip[base + 3 * span :]
                for i in range(span):
                    a[i], b[i], c[i], d[i] = _four_point(a[i], b[i], c[i], d[i])
            span *= 4
        if span < strip.size:
            b = strip[span:]
            for i in range(span):
                strip[i], b[i] = strip[i] + b[i], strip[i] - b[i]
        for r in range(rows):
            line, target, scale = strip[r * STRIP :], block[r, first:], after[r]
            for i in range(width):
                target[i] = line[i] * scale


def rotate_rows(tile: Array, rotation: Rotation) -> Array:
    """Each run of `rotation.size` values of each row, times the matrix."""
    before, dense, power, after, order = factors(rotation)
    runs = tile.reshape(-1, rotation.size)
    if order is not None:
        runs = runs[:, np.argsort(order)]
    out = np.empty(runs.shape, FLOAT32)
    mixes = len(dense) > 1 or rotation.kind == "random-matrix"
    _hadamard_runs(
        np.ascontiguousarray(runs).reshape(-1, power), before.reshape(-1, power),
        (np.ones_like(after) if mixes else after).reshape(-1, power), out.reshape(-1, power),
        np.empty(power, FLOAT32), np.empty(power, FLOAT32),
    )  # fmt: skip
    if mixes:
        out = out @ dense if power == 1 else np.matmul(dense.T, out.reshape(-1, len(dense), power))
        out = out.reshape(runs.shape)
        out *= after
    return (out if order is None else out[:, order]).reshape(tile.shape)


Tiles = Callable[[int, int], Iterator[tuple[int, Array]]]
"""Yields rows `start` to `stop` of the input in order, as (first row, tile)."""


def slab_rows(rotation: Rotation, budget_rows: int) -> int:
    """How many output rows of a rotation across rows are made at a time; at least one."""
    if rotation.size <= budget_rows:
        return rotation.size
    return min(rotation.size & -rotation.size, 1 << max(budget_rows, 1).bit_length() - 1)


def rotate_columns(tiles: Tiles, start: int, stop: int, columns: int, rotation: Rotation) -> Array:
    """Rows `start` to `stop` of M^T W, where M repeats the matrix along its diagonal."""
    if (stop - start) % rotation.size:
        return _rotate_part_of_block(tiles, start, stop - start, columns, rotation)
    before, dense, power, after, order = factors(rotation)
    out = np.empty((stop - start, columns), FLOAT32)
    for first, tile in tiles(start, stop):
        out[first - start : first - start + len(tile)] = tile
    mixes = len(dense) > 1 or rotation.kind == "random-matrix"
    strip = np.empty(power * STRIP, FLOAT32)
    for block in out.reshape(-1, rotation.size, columns):
        if order is not None:
            block[order] = block.copy()
        for run, first_scale, last_scale in zip(
            block.reshape(-1, power, columns), before.reshape(-1, power), after.reshape(-1, power)
        ):
            _hadamard_across_rows(run, first_scale, np.ones_like(last_scale) if mixes else last_scale, strip)
        if mixes:
            runs = block.reshape(len(dense), power, columns)
            for row, scale in enumerate(after.reshape(-1, power).T):
                runs[:, row] = (dense * scale).T @ runs[:, row]
        if order is not None:
            block[:] = block[order]
    return out


def _rotate_part_of_block(tiles: Tiles, start: int, rows: int, columns: int, rotation: Rotation) -> Array:
    """One pass over a block that is too large to hold: sum its slabs, weighted, then transform the sum."""
    before, dense, power, after, _ = factors(rotation)
    within = start % rotation.size
    top = start - within
    slabs = np.arange(rotation.size) // rows
    per_run = power // rows
    run, position = divmod(within // rows, per_run)
    signs = np.where(np.bitwise_count(slabs % per_run & position) % 2, -1, 1).astype(FLOAT32)
    weights = (dense[slabs // per_run, run] * signs * before)[:, None]

    out = np.zeros((rows, columns), FLOAT32)
    for slab in range(top, top + rotation.size, rows):
        for first, tile in tiles(slab, slab + rows):
            out[first - slab : first - slab + len(tile)] += tile * weights[first - top : first - top + len(tile)]
    strip = np.empty(rows * STRIP, FLOAT32)
    _hadamard_across_rows(out, np.ones(rows, FLOAT32), after[within : within + rows], strip)
    return out
