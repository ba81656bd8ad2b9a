"""Which linear layers read which norm."""

import re
from collections.abc import Iterator, Mapping

from dist_convert.errors import Refusal
from dist_convert.families.architecture import Architecture
from dist_convert.families.table import READS_ATTENTION_NORM, READS_MLP_NORM, Role
from dist_convert.sources.checkpoint import Checkpoint
from dist_convert.transforms.folding import Value

_READERS = {Role.ATTENTION_NORM: READS_ATTENTION_NORM, Role.MLP_NORM: READS_MLP_NORM}
_OPT_READERS: Mapping[str, tuple[str, ...]] = {
    "self_attn_layer_norm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "final_layer_norm": ("fc1",),
}


def layer_norms(architecture: Architecture) -> Iterator[Value]:
    for layer in range(architecture.layers):
        modules = list(architecture.layer_modules(layer))
        for norm in modules:
            if norm.role in _READERS:
                yield Value(norm.name, [module.name for module in modules if module.role in _READERS[norm.role]])


def normed_values(checkpoint: Checkpoint) -> list[Value]:
    """The outputs of the norms before attention and before the MLP."""
    if checkpoint.architecture:
        return list(layer_norms(checkpoint.architecture))
    kind = checkpoint.config.get("model_type")
    if kind != "opt":
        raise Refusal(f"constants cannot be folded in a {kind} model: what reads its norms is not known")
    if not checkpoint.config.get("do_layer_norm_before", True):
        raise Refusal(
            "constants cannot be folded with do_layer_norm_before off: the residual stream reads the norms too"
        )
    found = (re.fullmatch(r"(.*layers\.\d+)\.(\w+)\.weight", name) for name in checkpoint.tensors)
    return [
        Value(f"{match[1]}.{match[2]}", [f"{match[1]}.{reader}" for reader in _OPT_READERS[match[2]]])
        for match in found
        if match and match[2] in _OPT_READERS
    ]
