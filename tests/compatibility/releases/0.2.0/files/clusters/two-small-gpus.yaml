nodes:
  - {name: head, cpus: 8, gpus: 1, gpu_memory_gib: 16, accelerator: T4}
  - {name: worker, cpus: 8, gpus: 1, gpu_memory_gib: 16, accelerator: T4}
