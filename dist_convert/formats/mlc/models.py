"""How MLC-LLM names, fuses and shards the parameters of each family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dist_convert.families.table import Role


class Fusion(NamedTuple):
    """One parameter of a layer: the rows of these modules, joined in order."""

    name: str
    roles: tuple[Role, ...]
    shard: str
    """The name of MLC's function that cuts it among ranks."""


@dataclass(frozen=True)
class Model:
    qkv: tuple[Fusion, ...] = (Fusion("self_attn.qkv_proj", (Role.Q, Role.K, Role.V, Role.QKV), "_shard_qkv"),)
    out: Fusion = Fusion("self_attn.o_proj", (Role.OUT,), "_shard_o")  # noqa: RUF009
    up: Fusion = Fusion("mlp.gate_up_proj", (Role.GATE, Role.UP, Role.GATE_UP), "_shard_mlp_up")  # noqa: RUF009
    down: Fusion = Fusion("mlp.down_proj", (Role.DOWN,), "_shard_mlp_down")  # noqa: RUF009
    renames: Mapping[str, str] = field(default_factory=dict)
    root: str = ""
    ties: bool = True
    """Whether it can use the embedding as its head."""
    unties: bool = True
    """Whether it can have a head of its own."""
    biased: frozenset[Role] = frozenset()
    symbolic_vocabulary: tuple[Role, ...] = (Role.EMBEDDING, Role.HEAD)
    has_stages: bool = False
    has_ranks: bool = True


_LLAMA = Model()
_QWEN2 = Model(
    qkv=(_LLAMA.qkv[0]._replace(name="self_attn.c_attn", shard="_shard_qkv_weight"),),
    biased=frozenset({Role.Q, Role.K, Role.V}),
    symbolic_vocabulary=(),
)
_QWEN3 = replace(_QWEN2, biased=_QWEN2.biased | {Role.OUT})
_GEMMA3 = Model(
    qkv=tuple(Fusion(f"self_attn.{x}_proj", (Role[x.upper()],), f"_shard_{x}") for x in "qkv"),
    root="language_model.",
    unties=False,
    has_ranks=False,  # MLC marks its head norms as sharded, and then fails on them.
)

MODELS = {
    "llama": Model(has_stages=True),
    "mistral": Model(ties=False),
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "gemma2": Model(unties=False),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "phi3": Model(
        renames={
            "model.embed_tokens": "transformer.embd",
            "model.norm": "transformer.norm",
            "model.layers": "transformer.h",
            "input_layernorm": "ln",
            "self_attn.qkv_proj": "mixer.qkv_proj",
            "self_attn.o_proj": "mixer.out_proj",
        },
        symbolic_vocabulary=(Role.HEAD,),
    ),
    "mixtral": Model(
        up=_LLAMA.up._replace(name="moe.e1_e3"),
        down=_LLAMA.down._replace(name="moe.e2"),
        renames={"block_sparse_moe": "moe"},
    ),
    "qwen3_moe": replace(
        _QWEN3,
        up=_LLAMA.up._replace(name="mlp.moe_gate_up_proj", shard="_shard_moe_mlp_up"),
        down=_LLAMA.down._replace(name="mlp.moe_down_proj", shard="_shard_moe_mlp_down"),
        ties=False,
    ),
}
