# Bucket to bucket on a Ray cluster, for serving on two nodes of eight GPUs.
source: s3://models/Llama-3.1-405B-Instruct
output: s3://models/Llama-3.1-405B-Instruct-FP8
to: compressed-tensors
quantization: FP8_DYNAMIC
pipeline_stages: 2
tensor_parallel: 8
ray: auto
