nodes:
  - {name: server, cpus: 20, gpus: 1, gpu_memory_gib: 80, accelerator: A100}
