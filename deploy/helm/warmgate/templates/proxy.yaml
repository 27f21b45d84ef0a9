{{- if eq .Values.mode "proxy" }}
{{- $proxy := .Values.proxy }}
{{- $file := include "warmgate.file" . }}
{{- $pod := deepCopy .Values.pod }}
{{- $upstreams := $proxy.upstreams | default list }}
{{- if $proxy.selector }}
{{- $upstreams = prepend $upstreams (printf "http://%s:%d" (include "warmgate.host" (list . "upstreams")) (int $proxy.port)) }}
{{- end }}
{{- $peers := printf "http://%s:8000" (include "warmgate.host" (list . "gateways")) }}
{{- $command := list "warmgate" "proxy" "--upstream" (join "," $upstreams) "--peer" $peers "--max-requests" (int $proxy.maxRequests | toString) }}
{{- with $proxy.cachePort }}{{ $command = concat $command (list "--cache-port" (int . | toString)) }}{{ end }}
{{- $mounts := $pod.volumeMounts | default list }}
{{- if $file }}
{{- $command = concat $command (list "-c" "/etc/warmgate/warmgate.yaml") }}
{{- $mounts = append $mounts (dict "name" "config" "mountPath" "/etc/warmgate" "readOnly" true) }}
{{- end }}
{{- $shared := dict "root" . "pod" $pod "hasFile" $file }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
spec:
  replicas: {{ int $proxy.replicas }}
  selector:
    matchLabels: {{- include "warmgate.selector" . | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata: {{- include "warmgate.podMetadata" $shared | nindent 6 }}
    spec:
      {{- include "warmgate.podSpec" $shared | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - {{ include "warmgate.gatewayContainer" (dict "root" . "command" $command "secrets" (dict "WARMGATE_UPSTREAM_KEYS" "upstreamKeys" "STORE_PASSWORD" "storePassword") "env" (merge (include "warmgate.storeEnv" . | fromYaml) ($pod.env | default dict)) "envFrom" $pod.envFrom "mounts" $mounts "securityContext" $pod.containerSecurityContext) | indent 10 | trim }}
      {{- with include "warmgate.volumes" $shared | trim }}
      volumes: {{- nindent 8 . }}
      {{- end }}
{{- with $proxy.selector }}
---
# Headless, so that the gateway picks the pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-upstreams
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "warmgate.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- toYaml . | nindent 4 }}
  ports:
    - {name: http, port: {{ int $proxy.port }}}
{{- end }}
{{- end }}
