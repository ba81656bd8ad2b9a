"""What a trace returns, and the process that it runs in.

Importing torch and transformers takes longer than converting a small model. In a process of their
own they can be trimmed without touching the caller's, load beside numba, and give their memory back.
"""

import os
import pickle
import subprocess
import sys
import threading
from dataclasses import dataclass
from typing import NamedTuple

from dist_convert.errors import ConversionError, Failure
from dist_convert.graph.nodes import Expr
from dist_convert.kernels.compiler import load_compiler
from dist_convert.sources.checkpoint import Checkpoint


class Request(NamedTuple):
    checkpoint: Checkpoint
    as_float16: bool
    trust_remote_code: bool
    longrope: str | None


@dataclass(frozen=True)
class Variable:
    name: str
    expr: Expr
    is_quantizable: bool
    from_torch: bool
    """The stock converter never aliases a tensor with a numpy array."""
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Trace:
    spec_name: str
    revision: int
    variables: list[Variable]
    documents: dict[str, bytes]
    takes_vocab_mapping: bool
    dropped: dict[str, str]
    notes: list[str]
    problems: list[str]


def trace(request: Request) -> Trace:
    if "transformers.modeling_utils" in sys.modules:
        return _trace_here(request)
    # -P: a module in the current folder, which may be the untrusted source, must not be imported.
    command = [sys.executable, "-P", "-c", f"import gc; gc.disable(); import {__name__} as t; t.serve()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    threading.Thread(target=load_compiler, daemon=True).start()
    child = subprocess.run(command, input=pickle.dumps(request), stdout=subprocess.PIPE, env=environment)
    if child.returncode:
        raise Failure(f"the process that runs CTranslate2's loaders ended with status {child.returncode}")
    reply = pickle.loads(child.stdout)
    if isinstance(reply, ConversionError):
        raise reply
    return reply  # type: ignore[no-any-return]


def _trace_here(request: Request) -> Trace:
    from dist_convert.formats.ctranslate2.loaders import run_loader

    return run_loader(request)


def serve() -> None:
    from dist_convert.formats.ctranslate2.imports import trim_imports

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    request = pickle.load(sys.stdin.buffer)
    if not request.trust_remote_code:  # Remote code may need anything.
        trim_imports()
    reply: Trace | ConversionError
    try:
        reply = _trace_here(request)
    except ConversionError as error:
        reply = error
    pickle.dump(reply, replies)
    replies.flush()
    os._exit(0)  # Unloading torch takes half a second.
