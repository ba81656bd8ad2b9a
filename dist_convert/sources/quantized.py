"""Turns the weights of a quantized source back into floats, in the graph."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dist_convert.errors import Refusal, refuse_if, some
from dist_convert.families.patterns import best_match
from dist_convert.graph import ops
from dist_convert.graph.nodes import Dequantize, Expr
from dist_convert.kernels.dtypes import BFLOAT16, FLOAT16, FLOATS, DType
from dist_convert.kernels.presets import MAX_GROUP, PRESETS
from dist_convert.kernels.scheme import Scheme
from dist_convert.sources.checkpoint import Checkpoint

_FP8_METHODS = ("fp8", "fbgemm_fp8")
_RUNTIME_ONLY = (
    ".input_scale", ".input_scale_ub", ".input_zero_point", ".input_global_scale", ".activation_scale",
    ".output_scale", ".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".weight_shape",
)  # fmt: skip


def is_awq(checkpoint: Checkpoint) -> bool:
    return _method(checkpoint.config) == "awq"


def _method(config: Mapping[str, Any]) -> str | None:
    settings = config.get("quantization_config")
    if settings is not None and not isinstance(settings, dict):
        raise Refusal("config.json: quantization_config must be an object")
    return str(settings.get("quant_method", "an unnamed method")).lower() if settings else None


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    method = _method(checkpoint.config)
    if method == "awq":
        return checkpoint  # CTranslate2 runs these weights as they are.
    if method is None and any(name.endswith(".qweight") for name in checkpoint.tensors):
        method = "GPTQ or AWQ (it has qweight tensors)"
    if method not in (None, "compressed-tensors", *_FP8_METHODS):
        raise Refusal(
            f"the source is already quantized with {method}, which cannot be read; convert its float original"
        )
    if method:
        checkpoint = _restore(checkpoint, method)
    raw = [
        name
        for name, x in checkpoint.tensors.items()
        if x.dtype.name.startswith("float8") or (name.endswith((".weight", "_packed")) and x.dtype.kind in "iu")
    ]
    if raw:
        raise Refusal(f"{some(raw)} hold quantized values, but the source has no scale or quantization_config for them")
    return checkpoint


def _restore(checkpoint: Checkpoint, method: str) -> Checkpoint:
    settings = checkpoint.config["quantization_config"]
    tensors, dropped, problems = dict(checkpoint.tensors), dict(checkpoint.dropped), []
    try:
        _check_plain(settings)
        for name in checkpoint.tensors:
            module, _, leaf = name.rpartition(".")
            if leaf in ("weight_scale", "weight_scale_inv"):
                scheme = _fp8_scheme(settings) if method in _FP8_METHODS else _declared_scheme(settings, module)
                try:
                    tensors[f"{module}.weight"] = _weight(tensors, module, leaf, scheme, checkpoint.dtype)
                except Refusal as refusal:
                    problems.append(str(refusal))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Refusal(f"config.json: quantization_config is malformed ({type(error).__name__}: {error})") from None
    refuse_if(problems[:5])
    for name in [name for name in tensors if name.endswith(_RUNTIME_ONLY)]:
        dropped[name] = "describes the source's quantization"
        del tensors[name]
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    return replace(checkpoint, tensors=tensors, config=config, dropped=dropped)


def _check_plain(settings: Mapping[str, Any]) -> None:
    schemes = (settings.get("transform_config") or {}).get("config_groups", {}).values()
    if any(not entry["location"].startswith("weight_") for scheme in schemes for entry in scheme["apply"]):
        raise Refusal(
            "the source's transform_config has online transforms, which cannot be undone; convert its original"
        )
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Refusal("the source's sparsity_config stores sparse weights, which cannot be read")


@functools.cache
def _sized(scheme: Scheme, block_rows: int, group: int) -> Scheme:
    if type(block_rows) is not int or type(group) is not int or not 0 <= group <= MAX_GROUP:
        raise Refusal(f"the source's groups or blocks must be 1 to {MAX_GROUP} wide, and are {group!r}")
    if not 0 < block_rows <= MAX_GROUP:
        raise Refusal(f"the source's blocks must be 1 to {MAX_GROUP} high, and are {block_rows}")
    return replace(scheme, block_rows=block_rows, group=group)


def _fp8_scheme(settings: Mapping[str, Any]) -> Scheme:
    return _sized(PRESETS["FP8_DYNAMIC"].scheme, *settings.get("weight_block_size") or (1, 0))


def _declared_scheme(settings: Mapping[str, Any], module: str) -> Scheme:
    groups = {target: group for group in settings["config_groups"].values() for target in group["targets"]}
    kind = "Embedding" if "embed" in module else "Linear"
    group = groups.get(best_match(groups, module, kind) or "")
    if group is None:
        raise Refusal(f"{module} has a scale, but no group of the source's quantization_config targets it")
    weights, layout = group["weights"], group.get("format") or settings["format"]
    if layout == "naive-quantized":
        layout = f"{weights['type']}-quantized"
    for preset in PRESETS.values():
        found = (preset.format, preset.scheme.bits, not preset.scheme.asymmetric)
        if found == (layout, weights["num_bits"], weights.get("symmetric", True)):
            width = max(weights.get("group_size") or 0, 0)
            return _sized(preset.scheme, *weights.get("block_structure") or (1, width))
    raise Refusal(f"the source stores {module} as {weights['num_bits']}-bit {layout}, which cannot be read")


def _weight(tensors: dict[str, Expr], module: str, scale_name: str, scheme: Scheme, default: DType) -> Expr:
    """Takes the module's stored arrays out of `tensors`."""
    data = tensors.pop(f"{module}.weight_packed", None) or tensors.pop(f"{module}.weight", None)
    scale = tensors.pop(f"{module}.{scale_name}")
    zero = tensors.pop(f"{module}.weight_zero_point", None) if scheme.asymmetric else None
    shared = tensors.pop(f"{module}.weight_global_scale", None)
    if f"{module}.weight_g_idx" in tensors:
        raise Refusal("the source was quantized with activation ordering (weight_g_idx), which cannot be read")
    if data is None or len(data.shape) != 2 or data.dtype != scheme.data_dtype:
        raise Refusal(f"{module} has a scale, but no {scheme.data_dtype} matrix for it")

    shape = (data.rows, data.columns * 8 * data.dtype.itemsize // scheme.bits)
    dtype = scale.dtype if scale.dtype in (FLOAT16, BFLOAT16) else default
    layout = scheme.layout(*shape, dtype)
    expected = layout["scale"].shape
    if scale.size == 1 or scale.shape == expected[:1]:
        scale = ops.as_column(scale)
    fits = scale.shape == expected or (scale.size == 1 and not scheme.group)
    typed = scale.dtype == scheme.scale_dtype if scheme.scale_dtype is not None else scale.dtype in FLOATS
    if not fits or not typed:
        raise Refusal(
            f"{module}.{scale_name} is {scale.dtype} {list(scale.shape)}, but the source's "
            f"quantization_config calls for {list(expected)} on a weight of {list(shape)}"
        )
    if scheme.asymmetric and (zero is None or (zero.shape, zero.dtype) != layout["zero"][:2]):
        raise Refusal(f"{module} is asymmetric, but has no packed weight_zero_point")
    if (shared is not None and shared.size == 1) != bool(scheme.formula.tensor_scale):
        raise Refusal(f"{module}.weight_global_scale does not go with the source's quantization_config")
    stored = (data, scale, zero) if zero else (data, scale)
    return Dequantize(stored, scheme, shared and ops.as_column(shared), shape, dtype)
