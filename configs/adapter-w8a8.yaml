# Merges a LoRA adapter and quantizes for vLLM, in one pass.
source: meta-llama/Llama-3.1-8B-Instruct
adapter: ./my-adapter
output: out-tuned-w8a8
to: compressed-tensors
quantization: W8A8
