"""Converts real models, compares the CTranslate2 ones with the stock converter's, and runs each."""

import ctranslate2
import numpy as np
import torch
import transformers

from benchmarks.measure import download, parser_for, prepare, print_header, print_row, remove
from dist_convert import convert
from tests.support import mlc, models

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def chat_prompt(tokenizer):
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)


def generate(folder, tokenizer):
    prompt = tokenizer.tokenize(chat_prompt(tokenizer) if tokenizer.chat_template else "The Eiffel Tower is in")
    [result] = ctranslate2.Generator(folder).generate_batch([prompt], max_length=12, include_prompt_in_result=False)
    return tokenizer.decode(result.sequences_ids[0])


def translate(folder, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode("Translate to German: The house is small."))
    return tokenizer.convert_tokens_to_string(ctranslate2.Translator(folder).translate_batch([tokens])[0].hypotheses[0])


def encode(folder, tokenizer):
    ids = tokenizer.encode("Paris is the capital of France.")
    found = np.array(ctranslate2.Encoder(folder).forward_batch([ids]).last_hidden_state)
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(tokenizer.name_or_path)(torch.tensor([ids])).last_hidden_state
    return f"hidden states within {models.distance(found, expected.numpy()):.2f} of transformers'"


def listen(folder, tokenizer):
    features = transformers.AutoFeatureExtractor.from_pretrained(folder)(
        np.zeros(16000), sampling_rate=16000, return_tensors="np"
    )
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    view = ctranslate2.StorageView.from_array(features.input_features)
    [result] = ctranslate2.models.Whisper(folder).generate(view, [prompt], return_no_speech_prob=True)
    return f"silence has a no-speech probability of {result.no_speech_prob:.2f}"


def answer(model, tokenizer):
    ids = tokenizer(chat_prompt(tokenizer), return_tensors="pt")
    return tokenizer.decode(model.generate(**ids, max_new_tokens=8, do_sample=False)[0, ids.input_ids.shape[1] :])


RUNNERS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": generate,
    "openai-community/gpt2": generate,
    "google/flan-t5-small": translate,
    "google-bert/bert-base-uncased": encode,
    "openai/whisper-tiny": listen,
}


def main():
    work = parser_for(__doc__).parse_args().work
    prepare(work)
    ours, theirs = work / "output", work / "stock"
    print_header("Model", "Output", "Result")
    for name, run in RUNNERS.items():
        source = download(work, name)
        for kind in ("float32", "int8"):
            remove(theirs)
            convert(source, ours, quantization=kind, force=True)
            models.assert_same_files(ours, models.stock_convert(source, theirs, kind))
            print_row(
                name,
                f"{kind}, equal to stock",
                repr(run(str(ours), transformers.AutoTokenizer.from_pretrained(source))),
            )

    source = download(work, name := "HuggingFaceTB/SmolLM2-360M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for scheme, options in (("W8A8", {}), ("W4A16", {"group_size": 64})):
        convert(source, ours, to="compressed-tensors", quantization=scheme, force=True, **options)
        print_row(name, scheme, repr(answer(models.load(ours), tokenizer)))
    convert(source, ours, to="mlc", quantization="q4f16_1", force=True)
    print_row(
        name,
        "q4f16_1",
        repr(answer(mlc.into_llama(models.load(source), mlc.read_with_tvm(ours), "q4f16_1"), tokenizer)),
    )
    remove(ours)
    remove(theirs)


if __name__ == "__main__":
    main()
