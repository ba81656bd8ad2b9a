"""Folds constants into the linear layers around a value, leaving the model's function as it was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dist_convert.errors import Refusal, some
from dist_convert.graph import ops
from dist_convert.graph.nodes import Expr

Tensors = dict[str, Expr]


@dataclass(frozen=True)
class Value:
    """An activation: the module that makes it, and every module that reads it."""

    producer: str
    readers: Sequence[str]


def update(tensors: Tensors, name: str, result: Expr) -> None:
    tensors[name] = ops.provisionally(result, tensors[name])


def _check_readers(tensors: Mapping[str, Expr], value: Value, width: int, need_bias: bool) -> None:
    def fits(reader: str) -> bool:
        weight = tensors.get(f"{reader}.weight")
        is_linear = weight is not None and len(weight.shape) == 2 and weight.columns == width
        return is_linear and (f"{reader}.bias" in tensors or not need_bias)

    if unfit := [reader for reader in value.readers if not fits(reader)]:
        need = "a linear layer with a bias" if need_bias else "a linear layer"
        raise Refusal(f"cannot fold a constant out of {value.producer}: its reader {some(unfit)} is not {need}")


def multiply_inputs(tensors: Tensors, value: Value, multiplier: Expr) -> None:
    """The readers now do what they did to `value * multiplier`."""
    _check_readers(tensors, value, multiplier.size, need_bias=False)
    for reader in value.readers:
        update(tensors, f"{reader}.weight", ops.apply("multiply", tensors[f"{reader}.weight"], multiplier))


def add_to_inputs(tensors: Tensors, value: Value, addend: Expr) -> None:
    """The readers now do what they did to `value + addend`."""
    _check_readers(tensors, value, addend.size, need_bias=True)
    for reader in value.readers:
        bias = tensors[f"{reader}.bias"]
        shift = ops.matmul(tensors[f"{reader}.weight"], ops.as_column(addend))
        update(tensors, f"{reader}.bias", ops.apply("add", bias, ops.reshape(shift, bias.shape)))


def divide_outputs(tensors: Tensors, producer: str, divisor: Expr, offset: int = 0) -> None:
    """A norm or linear layer now gives its result over `divisor`. A norm's gain is `offset + weight`."""
    weight = tensors[f"{producer}.weight"]
    gain = ops.apply("add", weight, offset) if offset else weight
    gain = ops.apply("divide", gain, divisor if len(weight.shape) == 1 else ops.as_column(divisor))
    update(tensors, f"{producer}.weight", ops.apply("add", gain, -offset) if offset else gain)
    if bias := tensors.get(f"{producer}.bias"):
        update(tensors, f"{producer}.bias", ops.apply("divide", bias, divisor))


def fold_norm(tensors: Tensors, value: Value, offset: int = 0) -> None:
    """Moves a norm's gain and bias into its readers, so that it only normalises."""
    weight, bias = tensors[f"{value.producer}.weight"], tensors.get(f"{value.producer}.bias")
    if bias:
        add_to_inputs(tensors, value, bias)
        tensors[f"{value.producer}.bias"] = ops.constant(np.zeros(bias.shape, bias.dtype))
    multiply_inputs(tensors, value, ops.apply("add", weight, offset) if offset else weight)
    tensors[f"{value.producer}.weight"] = ops.constant(np.full(weight.shape, 1 - offset, weight.dtype))
