{{- if .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
{{- /* A ConfigMap is never half written, which YAML's three dots tell warmgate. */}}
{{- $end := ternary "\n...\n" "" (not (empty (include "warmgate.file" . | fromYaml).tenants)) }}
data: {{- dict "warmgate.yaml" (print (include "warmgate.file" .) $end) | toYaml | nindent 2 }}
  {{- if eq .Values.mode "ray" }}
  workers.v1.json: {{ include "warmgate.workerGroups" . | quote }}
  {{- end }}
  {{- if .Values.autoscaling.enabled }}
  {{- /* KubeRay starts the autoscaler with bash, which reads this first. Older releases take no other command. */}}
  autoscaler.sh: |
    unset BASH_ENV
    ray() {
      set -- "$(type -P ray)" "$@"
      {{- .Files.Get "scripts/restart.sh" | trim | nindent 6 }}
    }
  {{- end }}
{{- end }}
