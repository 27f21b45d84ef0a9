"""A simulated engine: vLLM's routes, metrics, batching and prefix cache, without a model."""
