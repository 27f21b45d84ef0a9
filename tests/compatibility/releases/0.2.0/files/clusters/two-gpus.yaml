nodes:
  - {name: server, cpus: 32, gpus: 2, gpu_memory_gib: 48, accelerator: L40S}
