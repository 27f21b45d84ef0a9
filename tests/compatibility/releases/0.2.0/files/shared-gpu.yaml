# Chat and embeddings on one card. Ray is asked for 0.6 of it, and each engine keeps to its share.
# With `gpu: 0.95` for chat, the plan says which value to lower.
#   warmgate plan -c examples/shared-gpu.yaml --cluster examples/clusters/one-a100.yaml
models:
  - name: chat
    source: Qwen/Qwen3-8B
    gpu: 0.5
    cpus: 12
    accelerator: A100
    engine_args:
      max_model_len: 8000
  - name: embed
    source: Qwen/Qwen3-Embedding-0.6B
    gpu: 0.1
    cpus: 2
    engine_args:
      runner: pooling
      max_model_len: 8000
