{{/* Refuses a `config` that cannot start, as far as its JSON Schema can tell. */}}

{{/* (dict "defs" DEFINITIONS "kind" SCHEMA "value" VALUE "path" TEXT) */}}
{{- define "warmgate.checkValue" -}}
{{- $value := .value }}
{{- $isMap := kindIs "map" $value }}
{{- $isList := kindIs "slice" $value }}
{{- $fitting := dict }}
{{- $words := list }}
{{- $takesText := false }}
{{- range .kind.anyOf | default (list .kind) }}
{{- range .anyOf | default (list .) }}
{{- $kind := . }}
{{- with get . "$ref" }}{{ $kind = get $.defs (base .) }}{{ end }}
{{- $type := toString $kind.type }}
{{- $words = concat $words ($kind.enum | default list) }}
{{- if or (and $isMap (eq $type "object")) (and $isList (eq $type "array")) }}{{ $fitting = $kind }}{{ end }}
{{- if not (or $kind.enum $kind.pattern (has $type (list "object" "array" "null"))) }}{{ $takesText = true }}{{ end }}
{{- end }}
{{- end }}
{{- if or (kindIs "invalid" $value) (not .kind) }}
{{- else if not (or $isMap $isList) }}
{{- if not (or $takesText (has (lower (toString $value)) $words) (contains "${" (toString $value))) }}
{{- fail (printf "%s has a value that it cannot take. `warmgate check -c FILE` says what to write." .path) }}
{{- end }}
{{- else if not $fitting }}
{{- fail (printf "%s cannot be a %s. `warmgate check -c FILE` says what to write." .path (ternary "mapping" "list" $isMap)) }}
{{- else if $isList }}
{{- range $index, $item := $value }}
{{- include "warmgate.checkValue" (dict "defs" $.defs "kind" ($fitting.items | default dict) "value" $item "path" (printf "%s[%d]" $.path $index)) }}
{{- end }}
{{- else }}
{{- $given := list }}
{{- range $key, $inner := $value }}
{{- $name := ternary (replace "-" "_" $key) $key (hasKey $fitting "properties") }}
{{- $kind := $fitting.additionalProperties }}
{{- $given = append $given $name }}
{{- if $fitting.properties }}{{ $kind = get $fitting.properties $name }}{{ end }}
{{- if and (eq $.path "config") (hasPrefix "x_" (lower $name)) }}
{{- else if and $fitting.properties (not $kind) }}
{{- /* A slip can make a secret part of a key, so only a plain word is repeated. */}}
{{- $shown := ternary $key "…" (regexMatch "^[A-Za-z_-]{1,24}$" $key) }}
{{- fail (printf "%s.%s is an unknown key. The keys there are: %s." $.path $shown (keys $fitting.properties | sortAlpha | join ", ")) }}
{{- else }}
{{- include "warmgate.checkValue" (dict "defs" $.defs "kind" ($kind | default dict) "value" $inner "path" (print $.path "." $name)) }}
{{- end }}
{{- end }}
{{- range $fitting.required }}
{{- if not (has . $given) }}{{ fail (printf "%s lacks `%s`." $.path .) }}{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the file. No message repeats a value. */}}
{{- define "warmgate.checkSecrets" -}}
{{- range .tenants }}
{{- range .keys }}
{{- $hash := . }}
{{- if kindIs "map" . }}{{ $hash = .hash }}{{ end }}
{{- if not (regexMatch `^(?i)\s*(sha256:[0-9a-f]{64}|(sha256:)?\$\{\w+\})\s*$` (toString $hash)) }}
{{- fail "config.tenants holds only a key's hash, as sha256:HEX, since a ConfigMap would show a key. `warmgate key` makes both." }}
{{- end }}
{{- end }}
{{- end }}
{{- range .models }}
{{- $values := merge (dict "key" .key) (.env | default dict) (.engine_args | default (get . "engine-args") | default dict) }}
{{- range $name, $value := $values }}
{{- $soundsSecret := regexMatch `(?i)^-*key$|(^|[-_])(api[-_]?keys?|token|secret|password|secret[-_]access[-_]key)$` $name }}
{{- if and $soundsSecret (kindIs "string" $value) (not (regexMatch `^(|\$\{\w+\})$` (toString $value))) }}
{{- fail (printf "A model's %s would show in the ConfigMap. Write ${NAME} in its place, and give NAME a secretKeyRef in pod.env." $name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list root FILE). What `envFrom` sets cannot be known here. */}}
{{- define "warmgate.checkVariables" -}}
{{- $root := index . 0 }}
{{- $values := $root.Values }}
{{- $isRay := eq $values.mode "ray" }}
{{- $readers := list $values.pod (ternary $values.head $values.gateway $isRay) }}
{{- $file := deepCopy (index . 1) }}
{{- $onNodes := list }}
{{- range $file.models }}{{ $onNodes = append $onNodes .env }}{{ $_ := unset . "env" }}{{ end }}
{{- range $key, $_ := $file }}{{ if hasPrefix "x-" (lower $key) }}{{ $_ := unset $file $key }}{{ end }}{{ end }}
{{- $secrets := dict "STORE_PASSWORD" "storePassword" "HF_TOKEN" "hubToken" }}
{{- range list (list $file $readers) (list $onNodes (concat $readers (values $values.workers))) }}
{{- $set := dict "HOME" 1 "PATH" 1 "HOSTNAME" 1 "OWN_STORE_PASSWORD" 1 }}
{{- $isOpen := false }}
{{- range last . }}
{{- range $name, $_ := .env }}{{ $_ := set $set $name 1 }}{{ end }}
{{- if .envFrom }}{{ $isOpen = true }}{{ end }}
{{- end }}
{{- range regexFindAll `\$?\$\{[A-Za-z_]\w*\}` (toJson (first .)) -1 }}
{{- $name := trimAll "${}" . }}
{{- $secret := get $secrets $name }}
{{- if or $isOpen (hasPrefix "$$" .) (hasKey $set $name) }}
{{- else if not $secret }}
{{- fail (printf "config has %s, which no pod is given. Set it in pod.env, as text or as a secretKeyRef." .) }}
{{- else if not (include "warmgate.secret" (list $root $secret)) }}
{{- fail (printf "config has %s, which no pod is given. Set secrets.%s." . $secret) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
