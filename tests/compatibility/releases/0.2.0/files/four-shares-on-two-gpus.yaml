# All four start, because the shares are reserved in an order that puts a 0.6 and a 0.4 on each card.
# Three shares of 0.6 would not fit, though they add up to less than 2.
#   warmgate plan -c examples/four-shares-on-two-gpus.yaml --cluster examples/clusters/two-gpus.yaml
models:
  - name: small
    source: Qwen/Qwen3-4B
    gpu: 0.4
    replicas: 2
  - name: large
    source: Qwen/Qwen3-8B
    gpu: 0.6
    replicas: 2
