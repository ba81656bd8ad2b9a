"""Serves the small reads of tiles: straight from a local file, or from large blocks fetched ahead."""

import bisect
import os
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dist_convert.storage.folder import Blob
from dist_convert.storage.local import LocalFolder
from dist_convert.storage.web import HubFolder

BLOCKS_AHEAD = 2
BLOCKS_BEHIND = 3
"""Held beside those ahead, counted in bytes, for expressions that read several tensors in step."""
MAX_GAP = 64 << 10
"""Unwanted bytes between two ranges that cost less than a second request."""


class Span(NamedTuple):
    blob: Blob
    start: int
    stop: int


def union(ranges: Iterable[tuple[int, int]], gap: int = 0) -> list[tuple[int, int]]:
    """Sorted, with those joined that are at most `gap` apart."""
    runs: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if runs and start <= runs[-1][1] + gap:
            runs[-1] = runs[-1][0], max(runs[-1][1], stop)
        else:
            runs.append((start, stop))
    return runs


class Reader:
    def __init__(self, upcoming: Iterable[Span] = ()) -> None:
        """`upcoming` is what will be read, in order. Other reads work too, at a request each."""
        self._descriptors: dict[Blob, int | None] = {}
        self._blocks: dict[Blob, list[Span]] = {}
        self._held: OrderedDict[Span, Future[bytes]] = OrderedDict()
        self._fetcher = ThreadPoolExecutor(BLOCKS_AHEAD + 1)
        self._order = self._plan_blocks([span for span in upcoming if self._descriptor(span.blob) is None])
        self._position = {block: index for index, block in enumerate(self._order)}
        self._requested = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._fetcher.shutdown(wait=False, cancel_futures=True)
        self._held.clear()
        for descriptor in self._descriptors.values():
            if descriptor is not None:
                os.close(descriptor)

    def read_into(self, out: NDArray[Any], blob: Blob, offset: int) -> None:
        """Fills an array of bytes."""
        descriptor = self._descriptor(blob)
        while out.size:
            count = self._copy(out, blob, offset) if descriptor is None else os.preadv(descriptor, [out.data], offset)
            if not count:
                raise blob.changed()
            out, offset = out[count:], offset + count

    def _descriptor(self, blob: Blob) -> int | None:
        if blob not in self._descriptors:
            local = (blob.folder.cached(blob) if isinstance(blob.folder, HubFolder) else None) or blob
            self._descriptors[blob] = local.folder.open(local) if isinstance(local.folder, LocalFolder) else None
        return self._descriptors[blob]

    def _plan_blocks(self, spans: list[Span]) -> list[Span]:
        """Merges and cuts the spans into blocks, and returns those in the order of their first use."""
        wanted = defaultdict(list)
        for blob, start, stop in spans:
            wanted[blob].append((start, stop))
        for blob, ranges in wanted.items():
            size, runs = blob.folder.block_size, union(ranges, MAX_GAP)
            self._blocks[blob] = [
                Span(blob, at, min(at + size, end)) for begin, end in runs for at in range(begin, end, size)
            ]
        order: dict[Span, None] = {}
        for blob, start, stop in spans:
            while start < stop and (block := self._block_at(blob, start)):
                order[block], start = None, block.stop
        return list(order)

    def _block_at(self, blob: Blob, offset: int) -> Span | None:
        blocks = self._blocks.get(blob, [])
        index = bisect.bisect_right(blocks, offset, key=lambda block: block.start) - 1
        return blocks[index] if index >= 0 and offset < blocks[index].stop else None

    def _copy(self, out: NDArray[Any], blob: Blob, offset: int) -> int:
        block = self._block_at(blob, offset)
        content = self._fetch(block)[offset - block.start :] if block else memoryview(blob.read(offset, out.size))
        count = min(out.size, len(content))
        out[:count] = np.frombuffer(content, np.uint8, count)
        return count

    def _fetch(self, wanted: Span) -> memoryview:
        ahead = self._position[wanted] + 1 + BLOCKS_AHEAD
        for block in [wanted, *self._order[max(self._requested, ahead - BLOCKS_AHEAD) : ahead]]:
            if block not in self._held:
                self._held[block] = self._fetcher.submit(block.blob.read, block.start, block.stop - block.start)
        self._requested = max(self._requested, ahead)
        self._held.move_to_end(wanted)

        budget = (BLOCKS_AHEAD + BLOCKS_BEHIND) * wanted.blob.folder.block_size
        excess = sum(block.stop - block.start for block in self._held) - budget
        for block in list(self._held):
            awaited = ahead - BLOCKS_AHEAD <= self._position[block] < ahead
            if excess > 0 and block != wanted and not awaited:
                excess -= block.stop - block.start
                del self._held[block]
        return memoryview(self._held[wanted].result())
