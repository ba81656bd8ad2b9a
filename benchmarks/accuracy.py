"""What quantizing costs, with and without --rotate: the KL divergence from the float32 model, in nats a token."""

import pydoc_data.topics

import ctranslate2
import numpy as np
import torch
import transformers

from benchmarks.measure import download, parser_for, prepare, print_header, print_row, remove
from dist_convert import convert
from tests.support import models

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
TOPICS = ("exceptions", "import", "naming", "objects")
"""Passages of the Python language reference, which every Python has."""
TOKENS = 256


def divergence(expected, found):
    expected, found = (torch.tensor(np.concatenate(logits)).log_softmax(-1) for logits in (expected, found))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def main():
    work = parser_for(__doc__).parse_args().work
    prepare(work)

    def in_ctranslate2(folder):
        generator = ctranslate2.Generator(str(folder), compute_type="int8_float32")
        return [np.array(generator.forward_batch([prompt]))[0] for prompt in prompts]

    def in_transformers(folder):
        model = models.load(folder)
        return [models.logits(model, prompt) for prompt in prompts]

    torch.set_num_threads(2)
    print_header("Model", "Output", "Plain", "With --rotate", "Plain over rotated")
    for name in MODELS:
        source, output = download(work, name), work / "output"
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        prompts = [tokenizer.encode(" ".join(pydoc_data.topics.topics[topic].split()))[:TOKENS] for topic in TOPICS]
        expected = in_transformers(source)

        remove(output)
        plain = divergence(expected, in_ctranslate2(models.stock_convert(source, output, "int8")))
        convert(source, output, quantization="int8", rotate=True, force=True)
        rotated = divergence(expected, in_ctranslate2(output))
        print_row(source.name, "CTranslate2 int8", f"{plain:.4f}", f"{rotated:.4f}", f"{plain / rotated:.1f}x")
        for scheme, options in (("W8A8", {}), ("W4A16", {"group_size": 64})):
            found = []
            for rotate in (False, True):
                convert(
                    source, output, to="compressed-tensors", quantization=scheme, rotate=rotate, force=True, **options
                )
                found.append(divergence(expected, in_transformers(output)))
            print_row(source.name, scheme, *(f"{value:.4f}" for value in found), f"{found[0] / found[1]:.1f}x")
    remove(output)


if __name__ == "__main__":
    main()
