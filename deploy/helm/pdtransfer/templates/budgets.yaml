{{- if .Values.podDisruptionBudget.enabled }}
{{- range $name := list "proxy" "prefiller" "decoder" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels:
    {{- include "pdtransfer.labels" (list $ $name) | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $.Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "pdtransfer.selector" (list $ $name) | nindent 6 }}
{{- end }}
{{- end }}
