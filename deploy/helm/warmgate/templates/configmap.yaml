{{- if .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
data: {{- dict "warmgate.yaml" (include "warmgate.file" .) | toYaml | nindent 2 }}
{{- end }}
