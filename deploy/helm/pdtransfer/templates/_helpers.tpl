{{/* `labels` and `selector` take (list $ COMPONENT). */}}
{{- define "pdtransfer.selector" -}}
app.kubernetes.io/name: pdtransfer
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "pdtransfer.labels" -}}
{{ include "pdtransfer.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* The values of one side, as YAML. Takes (list $ "prefiller") or (list $ "decoder"). */}}
{{- define "pdtransfer.side" -}}
{{- $values := (first .).Values }}
{{- $own := get $values (last .) }}
{{- $side := mergeOverwrite (deepCopy $values.engine) (deepCopy $own) }}
{{- range $key, $value := $own }}
{{- if kindIs "slice" $value }}
{{- $_ := set $side $key (concat (get $values.engine $key | default list) $value) }}
{{- end }}
{{- end }}
{{- toYaml $side }}
{{- end }}

{{/* A pod's metadata, and the start of its spec. Takes (list $ COMPONENT ITS_VALUES). */}}
{{- define "pdtransfer.pod" -}}
{{- $root := first . }}
{{- $own := last . }}
{{- $annotations := deepCopy $own.podAnnotations }}
{{- with $root.Values.secret.value }}
{{- $_ := set $annotations "checksum/secret" (sha256sum (print "restart on change: " .)) }}
{{- end -}}
metadata:
  labels:
    {{- include "pdtransfer.labels" (initial .) | nindent 4 }}
  annotations: {{ toJson $annotations }}
spec:
  # Their variables would read as settings: PDTRANSFER_PROXY_PORT, VLLM_PORT.
  enableServiceLinks: false
  automountServiceAccountToken: false
  imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  affinity: {{ toJson $own.affinity }}
{{- end }}

{{/*
A container's security context, from its values. RDMA pins memory, so one that is given a device
other than a GPU also gets IPC_LOCK, which the baseline Pod Security level forbids.
*/}}
{{- define "pdtransfer.securityContext" -}}
{{- $context := dict }}
{{- range $resource, $_ := .resources.limits }}
{{- if and (contains "/" $resource) (not (regexMatch "/(gpu|mig-)" $resource)) }}
{{- $context = dict "capabilities" (dict "add" (list "IPC_LOCK")) }}
{{- end }}
{{- end }}
{{- mergeOverwrite $context (deepCopy (.securityContext | default dict)) | toJson }}
{{- end }}

{{- define "pdtransfer.secretVolume" -}}
- name: secret
  secret:
    secretName: {{ .Values.secret.existingSecret | default (print .Release.Name "-secret") | quote }}
{{- end }}

{{- define "pdtransfer.secretMount" -}}
- name: secret
  mountPath: /etc/pdtransfer
  readOnly: true
{{- end }}

{{/* Fails if ARGS has one of FLAGS. Takes (list WHERE ARGS FLAGS WHY). */}}
{{- define "pdtransfer.refuseFlags" -}}
{{- range $arg := index . 1 }}
{{- $flag := regexFind "^[^=. ]*" $arg | replace "_" "-" }}
{{- if has $flag (index $ 2) }}
{{- fail (printf "%s: leave out %s: %s" (first $) $flag (last $)) }}
{{- end }}
{{- end }}
{{- end }}
