{{/* One group of a RayCluster: (dict "root" ROOT "name" NAME "group" SETTINGS "isHead" BOOL). */}}
{{- define "warmgate.rayGroup" -}}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $pod := mergeOverwrite (deepCopy $values.pod) (deepCopy .group) }}
{{- $cache := .group.modelCache | default $values.pod.modelCache | default (dict "emptyDir" dict) }}
{{- $controller := ternary "127.0.0.1" (include "warmgate.host" (list $root "head-svc")) .isHead | printf "http://%s:8001" }}
{{- $seconds := include "warmgate.seconds" $root | fromYaml }}

{{- $_ := set $pod "resources" ($pod.resources | default (dict "requests" (dict "cpu" 1 "memory" "2Gi"))) }}
{{- range $pod.volumeMounts }}
{{- if eq (clean .mountPath) "/dev/shm" }}{{ fail "The chart mounts /dev/shm itself. Drop that mount, and set pod.shmSize." }}{{ end }}
{{- end }}

{{- $offer := include "warmgate.offer" $pod | fromJson }}
{{- $hasGpus := false }}
{{- range $name, $count := $pod.resources.limits }}
{{- if and (regexMatch "gpu$|^nvidia.com/mig-" $name) (int $count) }}
{{- $hasGpus = true }}
{{- $taint := hasPrefix "nvidia.com/" $name | ternary "nvidia.com/gpu" $name }}
{{- $_ := set $pod "tolerations" (append ($pod.tolerations | default list) (dict "key" $taint "operator" "Exists" "effect" "NoSchedule") | uniq) }}
{{- end }}
{{- end }}

{{- /* Only small values pass through Ray's object store, which would take 30% of the memory. */}}
{{- $start := dict "node-ip-address" "$POD_IP" "node-name" "$POD_NAME" "node-manager-port" "6380" "object-store-memory" "100000000" }}
{{- if not $hasGpus }}
{{- /* Some runtimes show a node's cards to a pod that asked for none. */}}
{{- $_ := set $start "num-gpus" "0" }}
{{- else if $values.autoscaling.enabled }}
{{- /* Ray's autoscaler does not count MIG slices by itself. */}}
{{- $_ := set $start "num-gpus" (toString $offer.gpus) }}
{{- end }}
{{- if .isHead }}
{{- $_ := set $start "include-dashboard" "false" }}
{{- if and $values.workers (not $hasGpus) }}{{ $_ := set $start "num-cpus" "0" }}{{ end }}
{{- end }}
{{- range $flag, $value := $pod.rayStartParams }}
{{- $_ := set $start $flag (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- /* KubeRay refuses `labels` here from 1.5 on, and 1.4 has no other place for them. */}}
{{- $env := include "warmgate.rayEnv" . | fromYaml }}
{{- with $start.labels }}{{ $_ := set $env "WARMGATE_RAY_LABELS" . }}{{ end }}
{{- $_ := unset $start "labels" }}
{{- $added := dict }}
{{- with .group.accelerator }}{{ $_ := set $added (print "accelerator_type:" .) 1 }}{{ end }}
{{- if $values.autoscaling.enabled }}
{{- if not (or (hasKey $start "num-cpus") $offer.cpus) }}
{{- fail (printf "Ray's autoscaler must know the CPUs of every pod. Set %s.resources.requests.cpu." (ternary "head" (print "workers." .name) .isHead)) }}
{{- end }}
{{- /* By asking for this, the controller rules out a group that does not suit a model. */}}
{{- range $other := without (keys $values.workers) .name }}{{ $_ := set $added (print "warmgate-not:" $other) 1 }}{{ end }}
{{- end }}
{{- with $added }}{{ $_ := set $start "resources" (merge $offer.resources . | toJson | squote) }}{{ end }}

{{- $secrets := dict "WARMGATE_CLUSTER_TOKEN" "clusterToken" "RAY_AUTH_TOKEN" "rayToken" "HF_TOKEN" "hubToken" }}
{{- if .isHead }}{{ $_ := set $secrets "STORE_PASSWORD" "storePassword" }}{{ $env = merge $env (include "warmgate.storeEnv" $root | fromYaml) }}{{ end }}
{{- $shared := dict "root" $root "pod" $pod "hasFile" .isHead -}}
rayStartParams: {{- toYaml $start | nindent 2 }}
template:
  metadata: {{- include "warmgate.podMetadata" $shared | nindent 4 }}
  spec:
    {{- include "warmgate.podSpec" $shared | nindent 4 }}
    # Only Ray's autoscaler calls Kubernetes.
    automountServiceAccountToken: {{ and .isHead $values.autoscaling.enabled }}
    containers:
      # KubeRay takes the first container for Ray's.
      - name: ray
        {{- include "warmgate.image" $root | nindent 8 }}
        args:
          - bash
          - -c
          - |
            {{- if .isHead }}{{ $root.Files.Get "scripts/controller.sh" | trim | nindent 12 }}{{ end }}
            {{- $root.Files.Get "scripts/ray.sh" | trim | nindent 12 }}
        env: {{- include "warmgate.env" (list $root $secrets $env $pod.env) | nindent 10 }}
        {{- with $pod.envFrom }}
        envFrom: {{- toYaml . | nindent 10 }}
        {{- end }}
        ports:
          - {name: raylet, containerPort: 6380}
          {{- if .isHead }}
          - {name: gcs-server, containerPort: 6379}
          - {name: control, containerPort: 8001}
          {{- end }}
        # KubeRay's own probes ask the dashboard's agent, which plain `ray` does not have.
        readinessProbe:
          tcpSocket: {port: raylet}
          periodSeconds: 2
          timeoutSeconds: 2
        livenessProbe:
          tcpSocket: {port: raylet}
          initialDelaySeconds: 120
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
        lifecycle:
          preStop:
            exec:
              command:
                - bash
                - -c
                - |
                  {{- $root.Files.Get "scripts/leave.sh" | trim | nindent 18 }}
                - leave
                - {{ quote $controller }}
                - {{ quote $seconds.unready }}
                - {{ quote $seconds.drain }}
                - {{ ternary "head" "worker" .isHead }}
        resources: {{- toYaml $pod.resources | nindent 10 }}
        securityContext: {{- toYaml $pod.containerSecurityContext | nindent 10 }}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          - {name: model-cache, mountPath: /home/warmgate/.cache}
          {{- if .isHead }}
          - {name: config, mountPath: /etc/warmgate, readOnly: true}
          {{- end }}
          {{- with $pod.volumeMounts }}{{ toYaml . | nindent 10 }}{{ end }}
      - {{ include "warmgate.gatewayContainer" (dict "root" $root "command" (list "warmgate" "gateway" "--controller" $controller) "securityContext" $values.pod.containerSecurityContext) | indent 8 | trim }}
    volumes:
      - name: shm
        {{- /* A host cache lives there. Without a limit of its own, it has the pod's. */}}
        {{- $hasCache := false }}
        {{- range (include "warmgate.file" $root | fromYaml).models }}
        {{- if kindIs "map" . }}{{ $hasCache = or $hasCache .host_cache (get . "host-cache") }}{{ end }}
        {{- end }}
        emptyDir: {medium: Memory{{ if not $hasCache }}, sizeLimit: {{ $pod.shmSize }}{{ end }}}
      - name: model-cache
        {{- toYaml $cache | nindent 8 }}
      {{- include "warmgate.volumes" $shared | trim | nindent 6 }}
{{- end }}

{{- define "warmgate.rayEnv" -}}
POD_IP: {fieldRef: {fieldPath: status.podIP}}
POD_NAME: {fieldRef: {fieldPath: metadata.name}}
RAY_AUTH_MODE: token
RAY_USAGE_STATS_ENABLED: "0"
# preStop has drained by then. Ray would wait another 30 s for actors that never leave.
RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "0"
# Otherwise an idle Python starts for each CPU.
RAY_enable_worker_prestart: "0"
RAY_prestart_worker_first_driver: "0"
# Or when memory runs low, Ray would kill the actor that owns an engine, whatever uses the memory.
RAY_memory_monitor_refresh_ms: "0"
# On the model cache's volume, as vLLM's other compile caches are.
TRITON_CACHE_DIR: /home/warmgate/.cache/triton
{{- if .isHead }}
WARMGATE_WORKER_GROUPS: /etc/warmgate/workers.v1.json
{{- end }}
{{- end }}

{{/* What a pod with these settings offers Ray, as JSON. Its `cpus` are 0 if it does not say. */}}
{{- define "warmgate.offer" -}}
{{- $limits := .resources.limits | default dict }}
{{- $start := .rayStartParams | default dict }}
{{- $cpus := $limits.cpu | default (.resources.requests | default dict).cpu | default 0 | toString }}
{{- $cpus = ceil (divf (trimSuffix "m" $cpus) (hasSuffix "m" $cpus | ternary 1000 1)) }}
{{- $gpus := 0 }}
{{- range $name, $count := $limits }}
{{- if regexMatch "gpu$|^nvidia.com/mig-" $name }}{{ $gpus = add $gpus (int $count) }}{{ end }}
{{- end }}
{{- /* Ray's own `resources` are JSON, quoted for the shell. */}}
{{- $resources := $start.resources | default "{}" | toString | replace "\\" "" | trimAll "'\"" | fromJson }}
{{- $kind := .accelerator }}
{{- range keys $resources }}
{{- if hasPrefix "accelerator_type:" . }}{{ $kind = $kind | default (trimPrefix "accelerator_type:" .) }}{{ end }}
{{- end }}
{{- dict "cpus" (dig "num-cpus" $cpus $start | int) "gpus" (dig "num-gpus" $gpus $start | int) "accelerator" $kind "resources" $resources | toJson }}
{{- end }}

{{/* For the controller: the groups that Ray's autoscaler can add pods to. */}}
{{- define "warmgate.workerGroups" -}}
{{- $groups := list }}
{{- range $name, $group := ternary .Values.workers dict .Values.autoscaling.enabled }}
{{- $offer := omit (include "warmgate.offer" $group | fromJson) "resources" }}
{{- $groups = append $groups (merge (dict "name" $name "max" (max $group.replicas $group.maxReplicas)) $offer) }}
{{- end }}
{{- toJson $groups }}
{{- end }}
