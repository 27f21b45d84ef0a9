{{- define "warmgate.storeMetadata" -}}
name: {{ include "warmgate.store" . }}
namespace: {{ quote .Release.Namespace }}
labels: {{- include "warmgate.labels" . | nindent 2 }}
annotations:
  # Another release may have taken it over.
  helm.sh/resource-policy: keep
{{- end }}

{{- $store := .Values.store }}
{{- $name := include "warmgate.store" . }}
{{- /* Another label than the gateways', or their Services would lead here too. */}}
{{- $label := print "warmgate/store: " $name }}
{{- $secret := lookup "v1" "Secret" .Release.Namespace $name }}
{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" .Release.Name $secret }}
{{- $isOurs := or .Values.service.create (eq $owner .Release.Name) }}
{{- if $isOurs }}
apiVersion: v1
kind: Secret
metadata: {{- include "warmgate.storeMetadata" . | nindent 2 }}
data:
  password: {{ dig "data" "password" (randAlphaNum 43 | b64enc) $secret }}
{{- end }}
{{- if and $isOurs (include "warmgate.bringsStore" .) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "warmgate.storeMetadata" . | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  selector:
    matchLabels:
      {{ $label }}
  template:
    metadata:
      labels:
        {{ $label }}
    spec:
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- merge (pick $store "nodeSelector" "tolerations") (pick .Values.pod "securityContext") | toYaml | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ quote $store.image }}
          command: [valkey-server]
          args: [--requirepass, $(OWN_STORE_PASSWORD), --dir, /data, --appendonly, "yes", --save, "", --maxmemory, {{ int $store.memoryMiB }}mb]
          env: {{- include "warmgate.env" (list . dict (include "warmgate.storeEnv" . | fromYaml)) | nindent 12 }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: {{ mul 2 $store.memoryMiB }}Mi}
          securityContext: {{- toYaml .Values.pod.containerSecurityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $store.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $store.size }}}
---
apiVersion: v1
kind: Service
metadata: {{- include "warmgate.storeMetadata" . | nindent 2 }}
spec:
  selector:
    {{ $label }}
  ports:
    - {name: valkey, port: 6379}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmgate.storeMetadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{ $label }}
  policyTypes: [Ingress]
  ingress:
    # The gateways of any release in this namespace, since an upgrade installs a second one.
    - from:
        - podSelector:
            matchExpressions: [{key: warmgate/release, operator: Exists}]
      ports:
        - {port: 6379, protocol: TCP}
{{- end }}
{{- end }}
