# One replica whose layers are split over two nodes. Both nodes' gateways are ready, and both answer.
#   warmgate plan -c examples/pipeline-over-two-nodes.yaml --cluster examples/clusters/two-small-gpus.yaml
models:
  - name: chat
    source: Qwen/Qwen3-8B
    pipeline_parallel: 2
    engine_args:
      max_model_len: 8000
