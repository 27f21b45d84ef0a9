{{- /* What the schema cannot say, or not in helpful words. */}}
{{- $values := .Values }}
{{- $file := include "warmgate.file" . | fromYaml }}
{{- $hasKeys := include "warmgate.secret" (list . "apiKeys") }}

{{- if not $values.image.repository }}
{{- fail "Set image.repository. No image is published: build one from the Dockerfile, and push it to a registry of yours." }}
{{- end }}
{{- if regexMatch ":[^/]*$" $values.image.repository }}
{{- fail "image.repository ends in a tag. Move that to image.tag." }}
{{- end }}
{{- if contains "\x00" (include "warmgate.file" .) }}
{{- fail "A ConfigMap holds only UTF-8. Save the file for config as UTF-8." }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
{{- fail "Services are named after the release, so its name must start with a letter, hold no dot, and have at most 40 characters." }}
{{- end }}
{{- if or (and $hasKeys $values.noAuth) (not (or $hasKeys $values.noAuth $file.tenants $file.Error)) }}
{{- fail "Set either secrets.apiKeys (its value or existingSecret) or config.tenants, or noAuth=true to let in anyone who can reach the Service." }}
{{- end }}
{{- range $name, $secret := $values.secrets }}
{{- if and $secret.value $secret.existingSecret }}
{{- fail (printf "secrets.%s has both a value and an existingSecret. Keep one." $name) }}
{{- end }}
{{- end }}
{{- with $file.Error }}
{{- fail (print "config is not a warmgate.yaml. To pass a file, use --set-file config=FILE. " .) }}
{{- end }}
{{- $schema := .Files.Get "warmgate.schema.json" | fromJson }}
{{- include "warmgate.checkValue" (dict "defs" (get $schema "$defs") "kind" $schema "value" $file "path" "config") }}
{{- include "warmgate.checkSecrets" $file }}
{{- include "warmgate.checkVariables" (list . $file) }}
{{- if regexMatch `\b(sk-[\w-]*[A-Za-z0-9]{20}|hf_[A-Za-z]{30,})` (include "warmgate.file" .) }}
{{- fail "config holds what looks like a key, perhaps in a comment, and the ConfigMap would show it. Take it out." }}
{{- end }}
{{- $store := toString $file.store }}
{{- if and (contains "@" $store) (not (contains "}@" $store)) }}
{{- fail "config.store holds a password, which the ConfigMap would show. Put it in secrets.storePassword, and write ${STORE_PASSWORD} in its place." }}
{{- end }}
{{- if and (or $hasKeys $file.tenants) (or $values.monitoring.podMonitor $values.monitoring.scrapeConfig) (not (include "warmgate.secret" (list . "metricsKey"))) }}
{{- fail "With keys or tenants, monitoring needs secrets.metricsKey: an admin's key, for Prometheus." }}
{{- end }}
{{- if and $values.tls.secretName (or $values.monitoring.podMonitor $values.monitoring.scrapeConfig) (not $values.monitoring.tlsConfig) }}
{{- fail "With tls, monitoring needs monitoring.tlsConfig: Prometheus asks pods by their address, so give it the certificate's serverName." }}
{{- end }}
{{- $own := list }}
{{- range $file.models }}
{{- if not .url }}{{ $own = append $own . }}{{ end }}
{{- end }}

{{- if eq $values.mode "proxy" }}
{{- if not (or $values.proxy.selector $values.proxy.upstreams (gt (len (default list $file.models)) (len $own))) }}
{{- fail "mode=proxy needs proxy.selector or proxy.upstreams." }}
{{- end }}
{{- if or $own $values.workers $values.autoscaling.enabled $values.faultTolerance.redisAddress }}
{{- fail "mode=proxy starts no Ray and no model. Leave out config.models, workers, autoscaling and faultTolerance." }}
{{- end }}
{{- else }}
{{- if not $own }}
{{- fail "config lists no models. Write them in the values, or use --set-file config=warmgate.yaml." }}
{{- end }}
{{- $canGrow := false }}
{{- range $name, $group := $values.workers }}
{{- if and (hasKey $group "maxReplicas") (lt (int $group.maxReplicas) (int $group.replicas)) }}
{{- fail (printf "workers.%s.maxReplicas is below its replicas." $name) }}
{{- end }}
{{- $canGrow = or $canGrow (hasKey $group "maxReplicas") }}
{{- end }}
{{- if and $values.autoscaling.enabled (not $canGrow) }}
{{- fail "autoscaling needs a group in workers that has maxReplicas." }}
{{- end }}
{{- end }}
