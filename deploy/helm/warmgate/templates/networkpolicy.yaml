{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "warmgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Every port, since Ray, NCCL and Gloo pick their own.
    - from:
        - podSelector:
            matchLabels: {{- include "warmgate.selector" . | nindent 14 }}
    - ports:
        - {port: 8000, protocol: TCP}
      {{- with .Values.networkPolicy.clients }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
