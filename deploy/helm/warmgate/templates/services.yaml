{{- if .Values.service.create }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Values.service.name | default .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
  annotations:
    # Another release may have taken it over.
    helm.sh/resource-policy: keep
    {{- with .Values.service.annotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "warmgate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
---
{{- end }}
# This release's gateways, ready or not: for peers and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateways
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "warmgate.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
