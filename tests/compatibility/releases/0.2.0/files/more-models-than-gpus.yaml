# Three models share two GPUs. `chat` always has one, and the other goes to whichever is asked for.
models:
  - {name: chat, source: Qwen/Qwen3-8B, replicas: {min: 1, max: 2}}
  - {name: code, source: Qwen/Qwen2.5-Coder-7B-Instruct, replicas: {min: 0, max: 1}}
  - {name: small, source: Qwen/Qwen3-0.6B, replicas: {min: 0, max: 1}}
