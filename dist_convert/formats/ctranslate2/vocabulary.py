"""Gives the vocabulary one token for each row of the embedding, each at its own id."""

from typing import Any

from dist_convert.errors import some


def fit_vocabulary(spec: Any, tokenizer: Any, renumbered_by_loader: bool) -> list[str]:
    """Returns notes for the user."""
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    if hasattr(spec, "get_target_vocabulary_size"):
        size = spec.get_target_vocabulary_size()
        [source_size] = spec.get_source_vocabulary_size()
        wanted = [(spec._vocabularies["source"][0], source_size), (spec._vocabularies["target"][0], size)]
    else:
        # The speech specs can give their size only once they are validated.
        size = int(spec.vocab_size) if hasattr(spec, "vocab_size") else spec.get_vocabulary_size()
        wanted = [(spec._vocabulary, size)]

    for tokens, length in wanted:
        # The loaders list tokens in order of id, which closes any gap and moves all ids after it.
        if not renumbered_by_loader:
            fillers = iter(tokens[len(by_id) :])
            tokens[:] = [by_id[i] if i in by_id else next(fillers, f"<unused_id_{i}>") for i in range(length)]
        tokens[length:] = []
        tokens += [f"<unused_id_{i}>" for i in range(len(tokens), length)]
    lost = [repr(token) for index, token in sorted(by_id.items()) if index >= size]
    return [f"The embedding has {size} rows, so these tokens are left out: {some(lost)}."] if lost else []
