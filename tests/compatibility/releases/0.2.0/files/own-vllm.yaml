# A model that needs another vLLM than the nodes' usual one. It is placed only on nodes that have it.
#   warmgate doctor -c examples/own-vllm.yaml --ray-address auto
models:
  - name: chat
    source: Qwen/Qwen3-8B
    executable: /opt/vllm/bin/vllm
