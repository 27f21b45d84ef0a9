# A model too large for one card, on two nodes with one card each. No placement setting is needed.
#   warmgate plan -c examples/tensor-over-two-nodes.yaml --cluster examples/clusters/two-small-gpus.yaml
models:
  - name: chat
    source: Qwen/Qwen3-8B
    tensor_parallel: 2
    engine_args:
      max_model_len: 8000
