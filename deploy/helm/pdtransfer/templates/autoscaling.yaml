{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- if not .Values.monitoring.podMonitor }}
{{- fail "autoscaling needs monitoring.podMonitor, whose labels select the proxy's figures" }}
{{- end }}
{{- /* One engine leaves at a time, so the others can take what its drain leaves unfinished. */}}
{{- $policy := dict "type" "Pods" "value" 1 "periodSeconds" 60 }}
{{- $down := dict "stabilizationWindowSeconds" (int $scaling.scaleDownSeconds) "policies" (list $policy) }}
{{- range $name := list "prefiller" "decoder" }}
{{- $id := list $ $name }}
{{- $side := include "pdtransfer.side" $id | fromYaml }}
{{- if or (lt (int $side.replicas) 1) (gt (int $side.replicas) (int $side.maxReplicas)) }}
{{- fail (printf "%s: with autoscaling, replicas must be from 1 to maxReplicas" $name) }}
{{- end }}
---
{{- if eq $scaling.kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{- end }}
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels:
    {{- include "pdtransfer.labels" $id | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ $.Release.Name }}-{{ $name }}
  {{- if eq $scaling.kind "keda" }}
  minReplicaCount: {{ int $side.replicas }}
  maxReplicaCount: {{ int $side.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {{ toJson $down }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "set autoscaling.prometheus to the URL that KEDA should query" $scaling.prometheus | quote }}
        query: {{ printf "sum(pdtransfer_proxy_engines_needed{namespace=%q, job=%q, side=%q})" $.Release.Namespace $.Release.Name $name | quote }}
        threshold: "1"
        ignoreNullValues: "false" # With no figure, the fleet keeps its size.
  {{- else }}
  minReplicas: {{ int $side.replicas }}
  maxReplicas: {{ int $side.maxReplicas }}
  behavior:
    scaleDown: {{ toJson $down }}
  metrics:
    - type: External
      external:
        metric:
          name: pdtransfer_proxy_engines_needed
          selector:
            matchLabels:
              job: {{ $.Release.Name | quote }}
              side: {{ $name }}
        # The autoscaler adds the proxies' figures up, and gives each engine one of that sum.
        target:
          type: AverageValue
          averageValue: "1"
  {{- end }}
{{- end }}
{{- end }}
