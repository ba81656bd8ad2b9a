# For MLC-LLM on four GPUs, each of which reads only its own files.
source: meta-llama/Llama-3.1-70B-Instruct
output: out-llama-70b-mlc
to: mlc
quantization: q4f16_1
tensor_parallel: 4
preshard: true
system_message: You are a helpful assistant.
