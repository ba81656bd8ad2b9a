# A small chat model for CTranslate2, on the threads of one machine.
source: HuggingFaceTB/SmolLM2-360M-Instruct
output: out-smollm2-int8
quantization: int8
rotate: true  # Lowers the error of int8 activations; see docs/transforms.md.
