apiVersion: v2
name: warmgate
description: An OpenAI-compatible gateway and its vLLM engines on KubeRay, or the gateway alone
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
