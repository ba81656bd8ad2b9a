"""Fuses a rotation into a module. Activations are row vectors, and a weight is [outputs, inputs]."""

from dist_convert.errors import Refusal
from dist_convert.graph import ops, tiling
from dist_convert.kernels.rotation import Rotation
from dist_convert.transforms.folding import Tensors, update

MAX_DENSE_SIZE = 4096


def apply_matrix(tensors: Tensors, name: str, axis: int, rotation: Rotation) -> None:
    """W M for axis 1, and M^T W for axis 0."""
    x = tensors[name]
    length = x.columns if axis else x.rows
    if length % rotation.size:
        raise Refusal(f"head_dim {rotation.size} does not divide the {length} of {name}")
    check_size(rotation, name)
    if not axis and rotation.permuted and rotation.size * x.columns * 4 > tiling.SLAB_BYTES:
        raise Refusal(
            f"randomize shuffles whole rows of {name}, above the limit of {tiling.SLAB_BYTES >> 20} MiB; set head_dim"
        )
    update(tensors, name, ops.rotate(x, axis, rotation))


def check_size(rotation: Rotation, name: str) -> None:
    if rotation.kind == "hadamard" and rotation.dense_size > 1:
        raise Refusal(
            f"the type hadamard needs a power of two, unlike the {rotation.size} of {name}; use random-hadamard"
        )
    if rotation.dense_size > MAX_DENSE_SIZE:
        raise Refusal(f"{name} needs a dense factor of size {rotation.dense_size}, above the limit of {MAX_DENSE_SIZE}")


def rotate_inputs(tensors: Tensors, linear: str, rotation: Rotation) -> None:
    """The layer now does what it did to x M."""
    apply_matrix(tensors, f"{linear}.weight", 1, rotation.transpose())


def rotate_outputs(tensors: Tensors, linear: str, rotation: Rotation) -> None:
    """The layer now gives y M."""
    apply_matrix(tensors, f"{linear}.weight", 0, rotation)
    if f"{linear}.bias" in tensors:
        apply_matrix(tensors, f"{linear}.bias", 1, rotation)
