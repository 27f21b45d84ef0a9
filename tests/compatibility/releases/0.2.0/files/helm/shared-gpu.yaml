# Chat and embeddings on one card, in a single pod. Kubernetes gives it the whole card, and warmgate
# divides it.
config:
  models:
    - name: chat
      source: Qwen/Qwen3-8B
      gpu: 0.7
      engine_args:
        max_model_len: 8000
    - name: embed
      source: Qwen/Qwen3-Embedding-0.6B
      gpu: 0.2
      engine_args:
        runner: pooling
        max_model_len: 8000

head:
  resources:
    requests: {cpu: 8, memory: 48Gi}
    limits: {memory: 48Gi, nvidia.com/gpu: 1}
