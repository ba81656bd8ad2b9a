"""MLC-LLM: the tensor cache, the chat config and the model metadata, with no TVM."""
