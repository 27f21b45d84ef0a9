nodes:
  - {name: node-1, cpus: 128, gpus: 8, gpu_memory_gib: 180}
  - {name: node-2, cpus: 128, gpus: 8, gpu_memory_gib: 180}
  - {name: node-3, cpus: 128, gpus: 8, gpu_memory_gib: 180}
  - {name: node-4, cpus: 128, gpus: 8, gpu_memory_gib: 180}
