# The shares add up to 1.8, but none can span two cards.
#   warmgate plan -c examples/does-not-fit/three-shares-on-two-gpus.yaml --cluster examples/clusters/two-gpus.yaml
models:
  - {name: chat, source: Qwen/Qwen3-8B, gpu: 0.6, replicas: 3}
