# The experts in 4 bits, and all other linear layers in 8. Routers, the embedding and the head stay in float.
source: mistralai/Mixtral-8x7B-Instruct-v0.1
output: out-mixtral-mixed
to: compressed-tensors
schemes:
  - quantization: W4A16
    targets: ['re:.*experts\.']
  - quantization: W8A16
    targets: [Linear]
