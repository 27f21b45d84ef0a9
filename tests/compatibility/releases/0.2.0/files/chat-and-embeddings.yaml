# Two small models behind one URL. They run on a CPU too.
#   warmgate serve -c examples/chat-and-embeddings.yaml
models:
  - name: chat
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    engine_args:
      max_model_len: 4096
  - name: embed
    source: sentence-transformers/all-MiniLM-L6-v2
    engine_args:
      runner: pooling
