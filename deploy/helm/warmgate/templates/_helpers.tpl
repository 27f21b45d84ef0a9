{{- define "warmgate.labels" -}}
app.kubernetes.io/name: warmgate
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* A label of our own: on Ray's pods, app.kubernetes.io/name is KubeRay's. */}}
{{- define "warmgate.selector" -}}
warmgate/release: {{ .Release.Name }}
{{- end }}

{{- define "warmgate.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "warmgate.serviceAccount" -}}
{{- $account := .Values.serviceAccount }}
{{- $account.name | default (ternary .Release.Name "default" $account.create) }}
{{- end }}

{{- define "warmgate.host" -}}
{{- $root := index . 0 }}
{{- printf "%s-%s.%s.svc" $root.Release.Name (index . 1) $root.Release.Namespace }}
{{- end }}

{{- define "warmgate.file" -}}
{{- if .Values.tls.secretName }}
{{- $given := .Values.config | default dict }}
{{- $file := kindIs "string" $given | ternary (toString $given | fromYaml) (deepCopy $given) }}
{{- $tls := dict "cert" "/etc/warmgate-tls/tls.crt" "key" "/etc/warmgate-tls/tls.key" }}
{{- toYaml (set $file "gateway" (set ($file.gateway | default dict) "tls" $tls)) }}
{{ else if kindIs "string" .Values.config }}{{ .Values.config }}
{{- else if .Values.config }}{{ toYaml .Values.config }}
{{ end }}
{{- end }}

{{/* "true" if the file needs a store and names none. */}}
{{- define "warmgate.bringsStore" -}}
{{- $file := include "warmgate.file" . | fromYaml }}
{{- if and (or $file.tenants $file.responses) (not $file.store) }}true{{ end }}
{{- end }}

{{/* It is named after the Service, so that a second release that takes that over shares it. */}}
{{- define "warmgate.store" -}}
{{ .Values.service.name | default .Release.Name }}-store
{{- end }}

{{/* Pods have it from the start, so that they can follow a file that comes to need the store. */}}
{{- define "warmgate.storeEnv" -}}
OWN_STORE_PASSWORD: {secretKeyRef: {name: {{ include "warmgate.store" . }}, key: password}}
{{- end }}

{{/* The file's own times for a clean end, from which the pods' are derived. */}}
{{- define "warmgate.seconds" -}}
{{- $gateway := (include "warmgate.file" . | fromYaml).gateway | default dict }}
{{- $limits := dict "drain_seconds" 120 "unready_seconds" 3 }}
{{- range $key, $value := $gateway.limits }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $limits (replace "-" "_" $key) $value }}{{ end }}
{{- end -}}
drain: {{ ceil $limits.drain_seconds | int }}
unready: {{ ceil $limits.unready_seconds | int }}
{{- end }}

{{/* (list root NAME): where secrets.NAME is kept, or nothing if there is none. */}}
{{- define "warmgate.secret" -}}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- $secret := get $root.Values.secrets $name }}
{{- $isMadeUp := or (eq $name "clusterToken") (and (eq $name "rayToken") (eq $root.Values.mode "ray")) }}
{{- if or $secret.existingSecret $secret.value $isMadeUp }}
{{- dict "name" ($secret.existingSecret | default (print $root.Release.Name "-secrets")) "key" $secret.key | toJson }}
{{- end }}
{{- end }}

{{/* (list root SECRETS PLAIN...): maps from variables to secrets' names, and to values. Later ones win. */}}
{{- define "warmgate.env" -}}
{{- $root := index . 0 }}
{{- $env := dict }}
{{- range $variable, $name := index . 1 }}
{{- with include "warmgate.secret" (list $root $name) }}
{{- $_ := set $env $variable (dict "secretKeyRef" (fromJson .)) }}
{{- end }}
{{- end }}
{{- range slice . 2 }}
{{- range $variable, $value := . }}{{ $_ := set $env $variable $value }}{{ end }}
{{- end }}
{{- $list := list }}
{{- range $variable, $value := $env }}
{{- if kindIs "map" $value }}
{{- /* First, so that the others can refer to them. */}}
{{- $list = prepend $list (dict "name" $variable "valueFrom" $value) }}
{{- else }}
{{- $list = append $list (dict "name" $variable "value" (kindIs "string" $value | ternary $value (toJson $value))) }}
{{- end }}
{{- end }}
{{- toYaml $list }}
{{- end }}
