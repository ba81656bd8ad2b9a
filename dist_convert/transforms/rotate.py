"""`--rotate`: spreads outliers over all channels, with nothing left for the runtime to do."""

from dist_convert.errors import Refusal, some
from dist_convert.families.architecture import Architecture, Module
from dist_convert.families.table import READS_ATTENTION_NORM, READS_MLP_NORM, WRITES_RESIDUAL, Role
from dist_convert.graph import ops
from dist_convert.kernels.dtypes import FLOAT32
from dist_convert.kernels.rotation import Rotation
from dist_convert.sources.checkpoint import Checkpoint
from dist_convert.sources.modules import untied
from dist_convert.transforms.folding import Tensors, Value, fold_norm, update
from dist_convert.transforms.matrices import apply_matrix, rotate_inputs, rotate_outputs
from dist_convert.transforms.norms import layer_norms

_READS_RESIDUAL = READS_ATTENTION_NORM | READS_MLP_NORM | {Role.HEAD}
_MAKES_VALUES = (Role.V, Role.QKV, Role.KV_FROM_LATENT)


def rotate(checkpoint: Checkpoint, seed: int) -> Checkpoint:
    architecture = checkpoint.architecture
    if not architecture:
        raise Refusal(f"--rotate needs a known family, and {checkpoint.config.get('model_type')} is not one")
    if Role.POST_NORM in architecture.family.layer.values():
        raise Refusal(
            f"--rotate cannot apply to {architecture.model_type}: its post-norms scale each channel on the way into "
            "the residual stream, with no linear layer after them to take their gains"
        )
    if not checkpoint.generates_text:
        raise Refusal(f"--rotate would change the hidden states that {checkpoint.config['architectures']} returns")
    checkpoint = untied(checkpoint)
    tensors, modules = dict(checkpoint.tensors), list(architecture.modules())
    placed = {f"{module.name}.{leaf}" for module in modules for leaf in ("weight", "e_score_correction_bias")}
    placed |= {f"{module.name}.bias" for module in modules if module.has_bias}
    if unplaced := [name for name in tensors if name not in placed]:
        raise Refusal(f"--rotate does not know how {some(unplaced)} meet the residual stream")

    for value in (*layer_norms(architecture), Value(architecture.final_norm, [architecture.head])):
        fold_norm(tensors, value, architecture.family.norm_offset)
    residual = Rotation("random-hadamard", architecture.hidden, (seed, 0))
    value_size = architecture.count("v_head_dim", architecture.head_dim)
    for module in modules:
        values = Rotation("random-hadamard", value_size, (seed, 1, module.layer or 0))
        if module.role is Role.EMBEDDING:
            apply_matrix(tensors, f"{module.name}.weight", 1, residual)
        if module.role in _READS_RESIDUAL:
            rotate_inputs(tensors, module.name, residual.inverse())
        if module.role in _MAKES_VALUES:
            _rotate_values(tensors, module, values, architecture)
        if module.role is Role.OUT:
            rotate_inputs(tensors, module.name, values.inverse())
        if module.role in WRITES_RESIDUAL:
            rotate_outputs(tensors, module.name, residual)
    return checkpoint.with_tensors(tensors).noting(f"The model is rotated, with seed {seed}.")


def _rotate_values(tensors: Tensors, module: Module, rotation: Rotation, architecture: Architecture) -> None:
    if module.role is Role.V:
        rotate_outputs(tensors, module.name, rotation)
        return
    # The values are the last rows of a fused matrix, or with latent attention the last rows of each head.
    weight = tensors[f"{module.name}.weight"]
    blocks = architecture.heads if module.role is Role.KV_FROM_LATENT else 1
    count = rotation.size * (architecture.kv_heads if module.role is Role.QKV else 1)
    split = ops.reshape(ops.cast(weight, FLOAT32), (blocks, weight.rows // blocks, weight.columns))
    first = split.shape[1] - count
    rotated = ops.rotate(ops.take(split, 1, range(first, first + count)), 0, rotation)
    kept = ops.take(split, 1, range(first))
    pieces = [ops.take(part, 0, [block]) for block in range(blocks) for part in (kept, rotated)]
    update(tensors, f"{module.name}.weight", ops.concat([ops.reshape(p, (p.rows, p.columns)) for p in pieces]))
