# 1.05 GPUs are asked of one card. The plan says to lower chat's `gpu` to 0.9.
#   warmgate plan -c examples/does-not-fit/shares-over-one.yaml --cluster examples/clusters/one-a100.yaml
models:
  - {name: chat, source: Qwen/Qwen3-8B, gpu: 0.95, cpus: 12}
  - {name: embed, source: Qwen/Qwen3-Embedding-0.6B, gpu: 0.1, cpus: 2, engine_args: {runner: pooling}}
