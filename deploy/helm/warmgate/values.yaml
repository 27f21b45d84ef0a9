# ray: a RayCluster that starts the models of `config`. It needs the KubeRay operator.
# proxy: gateways alone, in front of servers that already run.
mode: ray

image:
  # Required. No image is published: build the Dockerfile's target `gpu` or `cpu` (for `proxy`,
  # `gateway`), and push it to a registry of yours.
  repository: ""
  tag: ""  # the default is the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

# warmgate.yaml, as YAML here or as text: --set-file config=warmgate.yaml
config:

# Each is a `value`, or the `key` of an `existingSecret`.
secrets:
  apiKeys: {value: "", existingSecret: "", key: api-keys}  # separated by commas or lines
  clusterToken: {value: "", existingSecret: "", key: cluster-token}  # made up if left empty
  rayToken: {value: "", existingSecret: "", key: ray-token}  # made up if left empty
  hubToken: {value: "", existingSecret: "", key: hub-token}  # HF_TOKEN
  upstreamKeys: {value: "", existingSecret: "", key: upstream-keys}  # for `proxy`
  redisPassword: {value: "", existingSecret: "", key: redis-password}
  # STORE_PASSWORD, for config.store: redis://:${STORE_PASSWORD}@HOST:6379/0
  storePassword: {value: "", existingSecret: "", key: store-password}
  metricsKey: {value: "", existingSecret: "", key: metrics-key}  # an admin's key, for Prometheus
noAuth: false  # serve without apiKeys or tenants

# For every pod. `head` and each of `workers` may set these keys too: maps are merged, and lists
# replaced. What concerns a container goes to Ray's, or under `proxy` to the gateway's.
pod:
  labels: {}
  annotations: {}
  env: {}  # NAME: text, or NAME: {secretKeyRef: ...} and any other `valueFrom`
  envFrom: []
  volumes: []
  volumeMounts: []
  modelCache: {}  # a volume source, mounted at ~/.cache. The default is an emptyDir
  shmSize: 8Gi  # the most that /dev/shm holds, unless a model has a host_cache. Its use is the pod's
  nodeSelector: {}
  affinity: {}
  tolerations: []  # a pod that asks for GPUs also tolerates the taint named after them
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containerSecurityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}

# Runs Ray's head and the controller. It offers engines its CPUs only if it has GPUs, or no workers.
head:
  resources: {}  # if empty, it requests 1 CPU and 2Gi
  rayStartParams: {}

# Groups of pods for engines, by name.
workers: {}
#  gpu:
#    replicas: 2
#    maxReplicas: 4  # with autoscaling, where `replicas` is the least
#    accelerator: A100  # its kind of GPU, for models that name one. Ray finds it out once a pod runs
#    resources:
#      limits: {cpu: 8, memory: 48Gi, nvidia.com/gpu: 1}
#    rayStartParams: {}

gateway:
  env: {}
  volumeMounts: []  # of pod.volumes, as for a routing policy of your own
  resources:
    requests: {cpu: 250m, memory: 256Mi}

proxy:
  replicas: 2
  # The labels of your servers' pods in this namespace, and their port. Each pod is one upstream.
  selector: {}
  port: 8000
  upstreams: []  # URLs, besides those or in their place
  maxRequests: 256
  cachePort: 0  # at which your servers pull each other's caches, if they do

# The Valkey that the chart brings if `config` has `tenants` or `responses`, and no `store`.
store:
  image: valkey/valkey:9-alpine
  memoryMiB: 1024  # the most that it holds. Its pod asks for twice that, to rewrite its file
  size: 8Gi
  storageClassName: ""
  nodeSelector: {}
  tolerations: []

service:
  create: true
  name: ""  # the default is the release's
  type: ClusterIP
  port: 8000
  annotations: {}

# A Secret of the type kubernetes.io/tls, as cert-manager makes. Gateways follow its changes.
tls:
  secretName: ""

ingress:
  host: ""  # with one, there is an Ingress
  className: ""
  annotations: {}
  tlsSecretName: ""  # the default is tls.secretName

serviceAccount:
  create: true
  name: ""  # the default is the release's, or `default` without `create`
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1  # of the workers, or of the proxies
  protectHead: false  # refuse to evict the head, which blocks a drain of its node

networkPolicy:
  enabled: true
  clients: []  # NetworkPolicy peers that may reach the gateways. Empty lets in all

faultTolerance:
  redisAddress: ""  # HOST:PORT of a Redis or Valkey, in which the head's state outlives it
  redisUsername: ""

autoscaling:
  enabled: false
  idleTimeoutSeconds: 300

# For the Prometheus operator.
monitoring:
  podMonitor: false  # the gateways
  scrapeConfig: false  # the controller and the engines
  labels: {}
  interval: 30s
  tlsConfig: {}  # with tls: at least the `serverName` of its certificate
