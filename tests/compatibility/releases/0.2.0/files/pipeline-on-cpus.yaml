# A replica over two nodes without any GPU. With one core per node, each rank gets a node.
#   warmgate plan -c examples/pipeline-on-cpus.yaml --cluster examples/clusters/two-cpu-nodes.yaml
models:
  - name: chat
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    pipeline_parallel: 2
    cpus: 1
