"""Every config field gives transformers' logits in the CTranslate2 runtime, or a refusal that names it."""

import dataclasses
import re

import pytest
import transformers

from dist_convert import Refusal, convert
from tests.support import models

DECODERS = (
    "Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3_5Text", "Gemma", "Gemma2", "Gemma3Text", "Gemma4Text", "Phi3",
    "GPT2", "GPTBigCode", "GPTJ", "CodeGen", "GPTNeoX", "OPT", "Bloom", "Falcon",
)  # fmt: skip
SCALINGS = {
    "base": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
}  # fmt: skip
OTHER_VALUES = {
    "head_dim": [16], "sliding_window": [16], "query_pre_attn_scalar": [3], "num_key_value_heads": [1, 4],
    "attn_logit_softcapping": [0.5], "final_logit_softcapping": [0.5], "use_bidirectional_attention": [True, "all"],
    "rotary_dim": [8], "word_embed_proj_dim": [16], "n_inner": [40], "num_kv_heads": [1, 4],
    "num_ln_in_parallel_attn": [1], "hidden_size_per_layer_input": [8], "num_kv_shared_layers": [1],
    "linear_conv_kernel_dim": [2],
}  # fmt: skip
TRAINING_ONLY = re.compile("drop|init|use_cache|summary|^output_|return_dict|is_encoder_decoder|moe_block")
MUST_CONVERT = re.compile(r"eps|(?<!pre_)rope_parameters=(base|linear|llama3)|(mlp|attention)_bias|head_dim|=relu")


def variations(name):
    config = getattr(transformers, f"{name}Config")(**models.TOYS[name])
    yield "unchanged", {}
    for field in (field.name for field in dataclasses.fields(config) if not TRAINING_ONLY.search(field.name)):
        value = vars(config).get(field)
        if field in OTHER_VALUES:
            yield from ((f"{field}={other}", {field: other}) for other in OTHER_VALUES[field])
        elif field == "use_sliding_window":
            yield field, {field: True, "sliding_window": 16, "max_window_layers": 1}
        elif isinstance(value, bool):
            yield f"{field}={not value}", {field: not value}
        elif "eps" in field:
            yield f"{field}=0.01", {field: 0.01}
        elif "act" in field and isinstance(value, str):
            yield from ((f"{field}={other}", {field: other}) for other in ("relu", "mish"))
        elif field == "rope_parameters":
            for label, scaling in SCALINGS.items():
                flat = {**value.get("full_attention", value), "rope_theta": 500.0, **scaling}
                yield (
                    f"{field}={label}",
                    {field: {**value, "full_attention": flat} if "full_attention" in value else flat},
                )
    if name == "Falcon":
        old = {"new_decoder_architecture": False, "num_kv_heads": 4}
        yield "multi_query=True, in the old decoder", {**old, "multi_query": True}
        yield "multi_query=False, in the old decoder", old
        yield "alibi=True, as in falcon-rw", {**old, "alibi": True, "parallel_attn": False}
    if name == "Phi3":
        factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 4.0, 8.0], "rope_theta": 1e4}
        for length in (64, 128, 192):
            rope = {"rope_type": "longrope", **factors}
            yield (
                f"rope_parameters=longrope, from {length}",
                {"original_max_position_embeddings": length, "rope_parameters": rope},
            )
        yield "partial_rotary_factor=0.5", {"partial_rotary_factor": 0.5}


CASES = [pytest.param(name, *case, id=f"{name}-{case[0]}") for name in DECODERS for case in variations(name)]


@pytest.mark.parametrize("name, label, settings", CASES)
def test_field_is_honoured_or_refused(tmp_path, out, name, label, settings):
    lengths = {key: 256 for key in ("max_position_embeddings", "n_positions") if key in models.TOYS[name]}
    try:
        source = models.make_toy(tmp_path / "source", name, **lengths, **settings)
        expected = models.logits(source)
    except Exception as error:
        assert settings, "the plain model must run"
        pytest.skip(f"transformers itself rejects this: {type(error).__name__}")
    try:
        convert(source, out)
    except Refusal as refusal:
        assert re.match(r"\w+", label)[0] in str(refusal)
        assert not (name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2") and MUST_CONVERT.search(label))
        assert (name, label) != ("Falcon", "multi_query=True"), "this is Falcon-40B"
    else:
        models.assert_same_logits(models.ct2_logits(out), expected)


@pytest.mark.parametrize("choice, original", [("short", 128), ("long", 64)])
def test_longrope_keeps_the_chosen_factors(tmp_path, out, choice, original):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 4.0, 8.0]}
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": original}
    source = models.make_toy(tmp_path / "source", "Phi3", rope_parameters={**rope, "rope_theta": 1e4}, **lengths)
    convert(source, out, longrope=choice)
    models.assert_same_logits(models.ct2_logits(out), models.logits(source))
