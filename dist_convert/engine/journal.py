"""What has been stored so far, kept beside it as small files that are only ever added."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import pydantic
import pydantic_core

from dist_convert.engine.parts import Cell
from dist_convert.storage.folder import WritableFolder


class Receipt(NamedTuple):
    file: str
    part: int
    tag: str
    cells: list[Cell]
    md5: str | None = None
    """Of the whole file, on its last part."""


@dataclass
class Entry:
    handles: dict[str, str] = field(default_factory=dict)
    """Empty for a file whose upload is about to begin."""
    receipts: list[Receipt] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)

    def extend(self, later: "Entry") -> None:
        self.handles |= later.handles
        self.receipts += later.receipts
        self.errors |= later.errors


@dataclass(frozen=True)
class Journal:
    """Nothing in it is taken on trust: a resumed run checks each part against its receipt."""

    folder: WritableFolder
    staging: str

    def add(self, entry: Entry) -> None:
        name = f"{self.staging}/journal-{time.time_ns():020}-{uuid.uuid4().hex[:8]}.json"
        self.folder.put(name, pydantic_core.to_json(entry))

    def read(self) -> Entry:
        whole = Entry()
        for entry in self._entries():
            whole.extend(entry)
        return whole

    def _entries(self) -> Iterator[Entry]:
        names = sorted(
            blob.name for name, blob in self.folder.files(self.staging).items() if name.startswith("journal-")
        )
        if not names:
            return
        parser = pydantic.TypeAdapter(Entry)
        with ThreadPoolExecutor(32) as pool:
            for content in pool.map(self.folder.get, names):
                try:
                    yield parser.validate_json(content or b"")
                except pydantic.ValidationError:
                    continue  # Torn by a crash. Its parts are made again.
