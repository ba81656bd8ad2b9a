"""CTranslate2 models, made by running its own loaders on tensors that only record."""
