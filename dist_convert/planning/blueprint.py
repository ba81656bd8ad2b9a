"""From a job's inputs to its rewritten output tensors, with every refusal that headers can decide."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dist_convert.errors import Refusal, refuse_if, some
from dist_convert.formats import registry
from dist_convert.formats.draft import Arrangement, Draft, File, Tensor
from dist_convert.graph.nodes import Source
from dist_convert.graph.rewrite import Rewriter
from dist_convert.job import Job
from dist_convert.kernels.dtypes import UINT8
from dist_convert.sources.checkpoint import Checkpoint
from dist_convert.sources.load import load_stored, normalized
from dist_convert.sources.naming import mismatches
from dist_convert.sources.origin import MAX_SIDE_BYTES, Inputs, escape_of
from dist_convert.sources.quantized import is_awq
from dist_convert.storage.folder import Blob
from dist_convert.transforms.pipeline import apply_transforms, has_transforms

RECORD_FILE = "dist-convert.json"
REPORT_FILE = "dist-convert.parquet"
_WRITTEN_BY_FORMATS = ("config.json", "model.bin", "model.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class Blueprint:
    draft: Draft
    tensors: Sequence[Tensor]
    """Rewritten."""
    copied: Mapping[str, Blob]
    side_files: Mapping[str, bytes]
    dropped: Mapping[str, str]
    notes: Sequence[str]
    rules_fired: Counter[str]

    def arrange(self, aliases: Mapping[str, str]) -> Arrangement:
        """The format's files, and those that the job asks to copy."""
        arrangement = self.draft.arrange(self.tensors, aliases)
        own = {*(file.name for file in arrangement.files), RECORD_FILE, REPORT_FILE}
        documents = arrangement.preview()
        own |= {name for name, content in documents.items() if content is not self.side_files.get(name)}
        refuse_if(_written_by_us(name) for name in self.copied.keys() & own)
        extra = {name: blob for name, blob in self.copied.items() if name not in documents}
        files = [
            File(name, [Source(blob, 0, (blob.size, 1), UINT8, name)]) for name, blob in extra.items() if blob.size
        ]
        empty = {name: b"" for name, blob in extra.items() if not blob.size}
        return Arrangement([*arrangement.files, *files], lambda md5s: {**arrangement.documents(md5s), **empty})


def draw_up(job: Job, inputs: Inputs) -> Blueprint:
    problems = [*registry.misplaced_options(job), *_uncopyable(inputs)]
    try:
        stored = load_stored(inputs.source)
        checkpoint = normalized(stored)
        refuse_if(_unusable(checkpoint, job))
        checkpoint = apply_transforms(checkpoint, job, inputs)
        named = {
            key: blob.read_whole(MAX_SIDE_BYTES) for key, blob in inputs.named.items() if key != "activation_scales"
        }
        draft = registry.draft(checkpoint, job, named)
    except Refusal as refusal:
        raise Refusal(*problems, *refusal.reasons) from None

    used = {name for tensor in draft.tensors for name in tensor.sources}
    dropped = {name: why for name, why in {**checkpoint.dropped, **draft.dropped}.items() if name not in used}
    if unaccounted := [name for name in stored.tensors if name not in used and name not in dropped]:
        problems.append(f"{job.to} has no place for {some(unaccounted)}")
    refuse_if(problems)

    rewrite = Rewriter()
    tensors = [
        Tensor(name, rewrite(x), shape, sources, stage, identity and (identity[0], rewrite(identity[1])))
        for name, x, shape, sources, stage, identity in draft.tensors
    ]
    copied = {posixpath.basename(name): blob for name, blob in inputs.copied.items() if blob}
    notes = [*checkpoint.notes, *draft.notes]
    return Blueprint(replace(draft, tensors=()), tensors, copied, checkpoint.files, dropped, notes, rewrite.fired)


def _unusable(checkpoint: Checkpoint, job: Job) -> Iterator[str]:
    if is_awq(checkpoint) and (job.to != "ctranslate2" or has_transforms(job)):
        yield "the source is quantized with AWQ, which converts only to ctranslate2, and without transforms"
    # CTranslate2's trace finds the same gaps, and reports them together with its other refusals.
    if job.to != "ctranslate2" or has_transforms(job):
        yield from mismatches(checkpoint)


def _uncopyable(inputs: Inputs) -> Iterator[str]:
    names = Counter(map(posixpath.basename, inputs.copied))
    for name, blob in inputs.copied.items():
        if not blob:
            yield f"--copy-files: the source has no file {name}"
        elif posixpath.basename(name) in _WRITTEN_BY_FORMATS or name.endswith((".safetensors", "adapter_config.json")):
            yield _written_by_us(name)
        elif names[posixpath.basename(name)] > 1:
            yield f"--copy-files: two files are called {posixpath.basename(name)}"
        elif escape := escape_of(blob):
            yield escape


def _written_by_us(name: str) -> str:
    return f"--copy-files: {name} would clash with the converted model's own files"
