{{- $monitoring := .Values.monitoring }}
{{- $key := include "warmgate.secret" (list . "metricsKey") }}
{{- $tls := and .Values.tls.secretName (toJson $monitoring.tlsConfig) }}
{{- if $monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "warmgate.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      {{- with $tls }}
      scheme: https
      tlsConfig: {{ . }}
      {{- end }}
      interval: {{ $monitoring.interval }}
      {{- with $key }}
      authorization:
        credentials: {{ . }}
      {{- end }}
      # The alerts know a gateway by this label.
      relabelings:
        - {action: replace, targetLabel: role, replacement: gateway}
{{- end }}
{{- if $monitoring.scrapeConfig }}
---
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- with $tls }}
  scheme: HTTPS
  tlsConfig: {{ . }}
  {{- end }}
  scrapeInterval: {{ $monitoring.interval }}
  {{- with $key }}
  authorization:
    credentials: {{ . }}
  {{- end }}
  httpSDConfigs:
    - url: http{{ if $tls }}s{{ end }}://{{ include "warmgate.host" (list . "gateways") }}:8000/metrics/targets
      {{- with $tls }}
      tlsConfig: {{ . }}
      {{- end }}
      refreshInterval: {{ $monitoring.interval }}
      {{- with $key }}
      authorization:
        credentials: {{ . }}
      {{- end }}
{{- end }}
