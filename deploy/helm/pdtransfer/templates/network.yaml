{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $prometheus := $policy.prometheus }}
{{- if and .Values.monitoring.podMonitor (not $prometheus) }}
{{- $namespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" "monitoring") }}
{{- $pods := dict "matchLabels" (dict "app.kubernetes.io/name" "prometheus") }}
{{- $prometheus = list (dict "namespaceSelector" $namespace "podSelector" $pods) }}
{{- end }}
{{- $names := list "proxy" "prefiller" "decoder" }}
{{- if .Values.cache.enabled }}
{{- $names = append $names "cache" }}
{{- end }}
{{- range $name := $names }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels:
    {{- include "pdtransfer.labels" (list $ $name) | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "pdtransfer.selector" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On every port, since engines and UCX take free ones.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: pdtransfer
              app.kubernetes.io/instance: {{ $.Release.Name | quote }}
    {{- if eq $name "proxy" }}
    - ports:
        - port: http
      {{- with $policy.clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- with $prometheus }}
    - ports:
        - port: http
      from: {{ toJson . }}
    {{- end }}
    {{- if and (eq $name "cache") $policy.remoteStore }}
    - from: {{ toJson $policy.remoteStore }}
    {{- end }}
{{- end }}
{{- end }}
