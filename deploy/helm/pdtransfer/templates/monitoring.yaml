{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "pdtransfer.labels" (list $ "monitoring") | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-pods
  labels: {{ toJson $labels }}
spec:
  jobLabel: app.kubernetes.io/instance
  selector:
    matchLabels:
      app.kubernetes.io/name: pdtransfer
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitoring.interval }}
{{- end }}
{{- if $monitoring.prometheusRule }}
{{- if not $monitoring.podMonitor }}
{{- fail "monitoring.prometheusRule needs monitoring.podMonitor, whose labels the rules select" }}
{{- end }}
{{- $ours := printf "namespace=%q, job=%q" .Release.Namespace .Release.Name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-alerts
  labels: {{ toJson $labels }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job=~\".+\"" $ours | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  pdtransfer.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
