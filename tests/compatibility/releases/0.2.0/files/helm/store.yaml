# Usage and stored responses in a Valkey that already runs, with its password in a Secret.
mode: proxy

proxy:
  selector: {app: vllm}

secrets:
  storePassword: {existingSecret: valkey, key: password}

config:
  store: redis://:${STORE_PASSWORD}@valkey:6379/0
  responses: {keep_days: 30}
