# The worker's Ray does not see its card. The plan names that node.
#   warmgate plan -c examples/tensor-over-two-nodes.yaml --cluster examples/clusters/worker-without-gpu.yaml
nodes:
  - {name: head, cpus: 8, gpus: 1, gpu_memory_gib: 16, accelerator: T4}
  - {name: worker, cpus: 8}
