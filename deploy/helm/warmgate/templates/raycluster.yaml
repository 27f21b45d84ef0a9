{{- if eq .Values.mode "ray" }}
{{- $scales := .Values.autoscaling.enabled }}
{{- /* An upgrade keeps the sizes that the autoscaler chose. */}}
{{- $running := dict }}
{{- if $scales }}
{{- range dig "spec" "workerGroupSpecs" list (lookup "ray.io/v1" "RayCluster" .Release.Namespace .Release.Name) }}
{{- $_ := set $running .groupName .replicas }}
{{- end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
  annotations:
    ray.io/overwrite-container-cmd: "true"
spec:
  {{- if $scales }}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ int .Values.autoscaling.idleTimeoutSeconds }}
    securityContext: {{- toYaml .Values.pod.containerSecurityContext | nindent 6 }}
    env: {{- include "warmgate.env" (list . (dict "RAY_AUTH_TOKEN" "rayToken") (dict "RAY_AUTH_MODE" "token" "BASH_ENV" "/etc/warmgate/autoscaler.sh")) | nindent 6 }}
    volumeMounts:
      - {name: config, mountPath: /etc/warmgate, readOnly: true}
  {{- end }}
  {{- with .Values.faultTolerance.redisAddress }}
  gcsFaultToleranceOptions:
    redisAddress: {{ quote . }}
    {{- with $.Values.faultTolerance.redisUsername }}
    redisUsername: {value: {{ quote . }}}
    {{- end }}
    {{- with include "warmgate.secret" (list $ "redisPassword") }}
    redisPassword:
      valueFrom:
        secretKeyRef: {{ . }}
    {{- end }}
  {{- end }}
  headGroupSpec:
    # The head is ready once a model serves, for which the workers must already have found it.
    headService:
      spec:
        clusterIP: None
        publishNotReadyAddresses: true
    {{- include "warmgate.rayGroup" (dict "root" . "name" "" "group" .Values.head "isHead" true) | nindent 4 }}
  {{- with .Values.workers }}
  workerGroupSpecs:
    {{- range $name, $group := . }}
    {{- $least := int $group.replicas }}
    {{- $most := ternary (max $least $group.maxReplicas) $least $scales }}
    - groupName: {{ $name }}
      replicas: {{ get $running $name | int | max $least | min $most }}
      minReplicas: {{ $least }}
      maxReplicas: {{ $most }}
      {{- include "warmgate.rayGroup" (dict "root" $ "name" $name "group" $group "isHead" false) | nindent 6 }}
    {{- end }}
  {{- end }}
{{- end }}
