# From the FP8 release to 4 bits, bucket to bucket. Credentials come from each node's role or environment.
source: s3://models/DeepSeek-V3
output: s3://models/DeepSeek-V3-W4A16
to: compressed-tensors
quantization: W4A16
tensor_parallel: 8
ray: auto
workers: 64
