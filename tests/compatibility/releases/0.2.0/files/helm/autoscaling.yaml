# No GPU pod runs until a request comes. Load then adds up to four, and they go once they are idle.
config:
  models:
    - name: chat
      source: Qwen/Qwen3-8B
      replicas: {min: 0, max: 4}

autoscaling:
  enabled: true

workers:
  gpu:
    replicas: 0
    maxReplicas: 4
    resources:
      limits: {cpu: 8, memory: 48Gi, nvidia.com/gpu: 1}
