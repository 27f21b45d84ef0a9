{{- $budget := .Values.disruptionBudget }}
{{- $isRay := eq .Values.mode "ray" }}
{{- $workers := 0 }}
{{- range .Values.workers }}{{ $workers = add $workers .replicas }}{{ end }}
{{- if and $budget.enabled (or .Values.workers (not $isRay)) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
spec:
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warmgate.selector" . | nindent 6 }}
  {{- if $isRay }}
      ray.io/node-type: worker
  # maxUnavailable needs an owner with a scale subresource, which a RayCluster lacks.
  minAvailable: {{ sub $workers $budget.maxUnavailable | max 0 }}
  {{- else }}
  maxUnavailable: {{ int $budget.maxUnavailable }}
  {{- end }}
{{- end }}
{{- if and $budget.enabled $budget.protectHead $isRay }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-head
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
spec:
  minAvailable: 1
  selector:
    matchLabels:
      {{- include "warmgate.selector" . | nindent 6 }}
      ray.io/node-type: head
{{- end }}
