import itertools
import random

import numpy as np
import pytest

from dist_convert.storage import stores
from dist_convert.storage.reader import Reader, Span
from dist_convert.storage.remote import RemoteFolder


@pytest.mark.parametrize("seed", range(5))
def test_tensors_read_out_of_order_are_fetched_once(monkeypatch, seed):
    chance, fetched, read = random.Random(seed), [], RemoteFolder.read
    monkeypatch.setattr(RemoteFolder, "block_size", 4096)
    monkeypatch.setattr(RemoteFolder, "read", lambda *arguments: fetched.append(arguments[-1]) or read(*arguments))
    edges = np.cumsum([0, *(chance.choice([16, 2048, 8200, 20_000]) for _ in range(40))]).tolist()
    content, folder = chance.randbytes(edges[-1]), stores.open_output("memory://reader", {})
    folder.put("weights", content)
    spans = [Span(folder.find("weights"), start, stop) for start, stop in itertools.pairwise(edges)]
    chance.shuffle(spans)
    with Reader(spans) as reader:
        for blob, start, stop in spans:
            reader.read_into(out := np.empty(stop - start, np.uint8), blob, start)
            assert out.tobytes() == content[start:stop]
    assert sum(fetched) < 1.01 * len(content)
