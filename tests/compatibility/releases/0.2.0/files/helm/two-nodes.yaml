# One replica whose layers are split over two pods, each with one GPU. Every pod answers.
config:
  models:
    - name: chat
      source: Qwen/Qwen3-8B
      gpu: 1
      pipeline_parallel: 2
      engine_args:
        max_model_len: 8000

workers:
  gpu:
    replicas: 2
    resources:
      limits:
        cpu: 8
        memory: 32Gi
        nvidia.com/gpu: 1
        # rdma/rdma_shared_device_a: 1
