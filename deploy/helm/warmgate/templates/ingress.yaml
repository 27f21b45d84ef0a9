{{- if .Values.ingress.host }}
{{- $ingress := .Values.ingress }}
{{- /* By default, nginx would hold back streams, refuse long prompts, and give up after a minute. */}}
{{- $ours := dict "proxy-buffering" "off" "proxy-body-size" "0" "proxy-read-timeout" "3600" }}
{{- if .Values.tls.secretName }}{{ $_ := set $ours "backend-protocol" "HTTPS" }}{{ end }}
{{- $annotations := deepCopy ($ingress.annotations | default dict) }}
{{- range $key, $value := $ours }}
{{- $annotations = merge $annotations (dict (print "nginx.ingress.kubernetes.io/" $key) $value) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecretName | default .Values.tls.secretName }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ .Values.service.name | default .Release.Name }}
                port: {name: http}
{{- end }}
