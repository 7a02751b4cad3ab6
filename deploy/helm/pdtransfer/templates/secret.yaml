{{- if eq (empty .Values.secret.existingSecret) (empty .Values.secret.value) }}
{{- fail "set one of secret.existingSecret and secret.value; `pdtransfer keygen` makes a secret" }}
{{- end }}
{{- with .Values.secret.value }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Release.Name }}-secret
  labels:
    {{- include "pdtransfer.labels" (list $ "secret") | nindent 4 }}
data:
  secret: {{ b64enc . | quote }}
{{- end }}
