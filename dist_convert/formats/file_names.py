"""The files by which a folder is known to hold a model, in any format."""

import re

MODEL_FILE = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(bin|safetensors)(\.index\.json)?|consolidated\.safetensors"
    r"|params_shard_\d+\.bin|(tensor|ndarray)-cache(-b16)?\.json|mlc-chat-config\.json|model-metadata\.json"
    r"|dist-convert\.(json|parquet)"
)
"""`--force` removes these, and with them the following."""
MODEL_SIDE_FILE = re.compile(
    r"(\w+_)?vocabulary(_\d+)?\.(json|txt)|vmap\.txt|(|adapter_|generation_|tokenizer_|(pre)?processor_)config\.json"
    r"|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|(special_tokens_map|added_tokens|normalizer)\.json"
    r"|chat_template\.(json|jinja)|spiece\.model|sentencepiece\.bpe\.model|(source|target)\.spm"
)
OPENED_FIRST = ("tensor-cache.json", "config.json", "mlc-chat-config.json", "model.bin")
"""No loader gets anywhere without the last of these that a format has. They appear last, and go first."""
