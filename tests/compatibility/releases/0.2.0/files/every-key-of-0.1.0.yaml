# Each key, at a value that is not its default.
models:
  - &first
    name: chat
    source: org/model
    replicas: {min: 0, max: 3, target_requests: 7, down_seconds: 30}
    max-requests: 16
    policy: round-robin
    gpu: 1
    cpus: 2
    accelerator: A100
    tensor_parallel: 2
    pipeline_parallel: 3
    engine: sim
    executable: /opt/other/bin/vllm
    engine_args:
      --max-model-len: 8000
      enforce_eager: yes
      enable_prefix_caching: false
      disable_log_stats: false
      seed: -1
      revision: 1.10
      code_revision: 2024-08-26
      tokenizer: null
      gpu_memory_utilization: 0.85
      lora_modules: [sql=/adapters/sql]
      allowed_origins: ["*"]
      limit_mm_per_prompt: {image: 2}
      hf_overrides: {rope_scaling: {factor: 4.0, type: yarn}, eps: 1e-6, tied: true}
      compilation_config.mode: 2
      chat_template: "{{ messages }} costs $5"
    env: {A: on, B: 010, C: "$HOME"}
    start_seconds: 90
  - {<<: *first, name: 3.10, replicas: 2, engine_args: {}}
gateway:
  host: 0.0.0.0
  port: "9000"
  cors_origins: ["https://app.example"]
  access_log: /var/log/warmgate.jsonl
  resume: no
  limits:
    body_bytes: 1_000_000
    header_bytes: 2048
    nesting: 16
    send_seconds: 1.5
    read_seconds: 2
    buffered_bytes: 3000000
    queue_requests: 4
    queue_seconds: 5
    start_seconds: 6
    drain_seconds: 7
    unready_seconds: 0
routing: {policy: power-of-two}
engine_ports: {first: 30000, last: 30099}
