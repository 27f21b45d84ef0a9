# Two gateways in front of a vLLM Deployment that already runs in this namespace. No Ray.
mode: proxy

proxy:
  replicas: 2
  selector: {app: vllm}
  port: 8000

config:
  gateway: {access_log: "-"}
