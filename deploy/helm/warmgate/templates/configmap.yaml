{{- if include "warmgate.file" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
{{- /* A ConfigMap is never half written, which YAML's three dots tell warmgate. */}}
{{- $end := ternary "\n...\n" "" (not (empty (include "warmgate.file" . | fromYaml).tenants)) }}
{{- $text := include "warmgate.file" . }}
{{- if include "warmgate.bringsStore" . }}
{{- $store := printf "redis://:${OWN_STORE_PASSWORD}@%s.%s.svc:6379/0" (include "warmgate.store" .) .Release.Namespace }}
{{- /* The user's own lines keep their numbers, for error messages, if the line can just be added. */}}
{{- $added := printf "%s\nstore: %s\n" (regexReplaceAll `\n\.\.\.\s*$` $text "") $store }}
{{- $whole := set (fromYaml $text) "store" $store }}
{{- $text = ternary $added (toYaml $whole) (and (deepEqual (fromYaml $added) $whole) (not (hasKey (fromYaml $text) "store"))) }}
{{- end }}
data: {{- dict "warmgate.yaml" (print $text $end) | toYaml | nindent 2 }}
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
