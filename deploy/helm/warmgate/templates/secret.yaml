{{- $name := print .Release.Name "-secrets" }}
{{- $before := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $data := dict }}
{{- range $key, $secret := .Values.secrets }}
{{- if and (include "warmgate.secret" (list $ $key)) (not $secret.existingSecret) }}
{{- /* A token that was made up stays: what runs knows no other. */}}
{{- $_ := set $data $secret.key (b64enc $secret.value | default (get $before $secret.key) | default (randAlphaNum 43 | b64enc)) }}
{{- end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "warmgate.labels" . | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
