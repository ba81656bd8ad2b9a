"""Reads MLC output with TVM, and puts it back into a transformers model."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np


def read_with_tvm(folder):
    """In a process of its own, since TVM and numba each bring an LLVM."""
    return pickle.loads(
        subprocess.run([sys.executable, "-P", __file__, folder], stdout=subprocess.PIPE, check=True).stdout
    )


def dequantize(arrays, module, mode, columns):
    if f"{module}.weight" in arrays:
        return arrays[f"{module}.weight"].astype(np.float32)
    words, scales = arrays[f"{module}.q_weight"], arrays[f"{module}.q_scale"].astype(np.float32)
    if mode == "q4f16_0" and "embed" not in module:
        words, scales = words.T, scales.T
    bits, group, middle = (3, 40, 3) if mode.startswith("q3") else (4, 32, 7)
    codes = (words[:, :, None] >> np.arange(0, 32 - bits + 1, bits, dtype=np.uint32)) & (2**bits - 1)
    return ((codes.reshape(len(words), -1).astype(np.float32) - middle) * scales.repeat(group, 1))[:, :columns]


def into_llama(model, arrays, mode):
    import torch

    fused = {
        "q_proj": "qkv_proj",
        "k_proj": "qkv_proj",
        "v_proj": "qkv_proj",
        "gate_proj": "gate_up_proj",
        "up_proj": "gate_up_proj",
    }
    taken = {}
    for name, parameter in model.named_parameters():
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        module = f"{parent}.{fused.get(leaf, leaf)}".lstrip(".")
        start = taken.get(module, 0)
        taken[module] = start + len(parameter)
        parameter.data = torch.from_numpy(
            dequantize(arrays, module, mode, parameter.shape[-1])[start : taken[module]].copy()
        )
    return model


def _read(folder):
    import tvm
    from tvm.contrib import tvmjs

    arrays = {name: x.numpy() for name, x in tvmjs.load_tensor_cache(folder, tvm.cpu())[0].items()}
    tvm.get_global_func("vm.builtin.tensor_cache.load")(folder, 1, 0)
    for shard in json.loads(Path(folder, "tensor-cache.json").read_text())["records"]:
        for name in (record["name"] for record in shard["records"]):
            assert np.array_equal(tvm.get_global_func("vm.builtin.tensor_cache.get")(name).numpy(), arrays[name]), name
    return arrays


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(_read(sys.argv[1])))
