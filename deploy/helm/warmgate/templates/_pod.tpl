{{/* What Ray's pods and the proxy's share. Each takes (dict "root" ROOT "pod" SETTINGS). */}}

{{- define "warmgate.podMetadata" -}}
labels:
  {{- merge (include "warmgate.selector" .root | fromYaml) (.pod.labels | default dict) | toYaml | nindent 2 }}
{{- with .pod.annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "warmgate.podSpec" -}}
{{- $seconds := include "warmgate.seconds" .root | fromYaml -}}
# A Service named vllm would set VLLM_PORT to a URL.
enableServiceLinks: false
serviceAccountName: {{ include "warmgate.serviceAccount" .root }}
terminationGracePeriodSeconds: {{ add $seconds.unready $seconds.drain 30 }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "securityContext" "nodeSelector" "affinity" "tolerations" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{- with get $.pod $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "warmgate.volumes" -}}
{{- if .hasFile }}
- name: config
  configMap: {name: {{ .root.Release.Name }}}
{{- end }}
{{- with include "warmgate.secret" (list .root "apiKeys") }}
{{- $secret := fromJson . }}
- name: api-keys
  secret:
    secretName: {{ quote $secret.name }}
    items: [{key: {{ quote $secret.key }}, path: api-keys}]
{{- end }}
{{- with .root.Values.tls.secretName }}
- name: tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- with .pod.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Also takes `command`, and the container's `secrets`, `env`, `envFrom` and `mounts`. */}}
{{- define "warmgate.gatewayContainer" -}}
{{- $values := .root.Values }}
{{- $command := concat .command (list "--host" "0.0.0.0" "--port" "8000") }}
{{- $secrets := merge (dict "WARMGATE_CLUSTER_TOKEN" "clusterToken") (.secrets | default dict) }}
{{- $env := dict }}
{{- $mounts := concat (.mounts | default list) ($values.gateway.volumeMounts | default list) }}
{{- if $values.tls.secretName }}
{{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/etc/warmgate-tls" "readOnly" true) }}
{{- end }}
{{- if $values.noAuth }}
{{- $command = append $command "--no-auth" }}
{{- else if include "warmgate.secret" (list .root "apiKeys") }}
{{- /* A file, so that keys change without a restart. */}}
{{- $_ := set $env "WARMGATE_API_KEYS_FILE" "/etc/warmgate-keys/api-keys" }}
{{- $mounts = append $mounts (dict "name" "api-keys" "mountPath" "/etc/warmgate-keys" "readOnly" true) }}
{{- else if eq $values.mode "ray" }}
{{- $command = append $command "--tenants-only" }}
{{- end }}
{{- if $values.autoscaling.enabled }}
{{- $command = concat (list "bash" "-c" (.root.Files.Get "scripts/restart.sh") "restart") $command }}
{{- end -}}
name: gateway
{{ include "warmgate.image" .root }}
args: {{- toYaml $command | nindent 2 }}
env: {{- include "warmgate.env" (list .root $secrets $env .env $values.gateway.env) | nindent 2 }}
{{- with .envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
ports:
  - {name: http, containerPort: 8000}
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
{{- if not $values.autoscaling.enabled }}
livenessProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
resources: {{- toYaml $values.gateway.resources | nindent 2 }}
securityContext: {{- toYaml .securityContext | nindent 2 }}
volumeMounts: {{- toYaml $mounts | nindent 2 }}
{{- end }}
