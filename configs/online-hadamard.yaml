# Rotates the input of each down projection at run time, which --rotate cannot reach.
# vLLM applies it. transformers does not, and gives wrong results with this output.
source: meta-llama/Llama-3.1-8B-Instruct
output: out-online-w8a8
to: compressed-tensors
quantization: W8A8
rotate: true
transform_config:
  config_groups:
    down:
      type: hadamard
      head_dim: 128
      apply:
        - {targets: ['re:.*down_proj$'], location: input}
        - {targets: ['re:.*down_proj$'], location: weight_input, inverse: true}
