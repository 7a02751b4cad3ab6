{{- if .Values.cache.enabled }}
{{- $id := list $ "cache" }}
{{- $cache := .Values.cache }}
{{- if ne (empty $cache.disk.size) (empty $cache.disk.claimSize) }}
{{- fail "set both cache.disk.size and cache.disk.claimSize, or neither" }}
{{- end }}
{{- if and (gt (int $cache.replicas) 1) (not $cache.remote) }}
{{- fail "several cache servers share nothing without cache.remote: set it, or cache.replicas to 1" }}
{{- end }}
# Not headless: engines reconnect to the same address when the pod is replaced.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-cache
  labels:
    {{- include "pdtransfer.labels" $id | nindent 4 }}
spec:
  sessionAffinity: ClientIP # All of an engine's ranks must use one server.
  selector:
    {{- include "pdtransfer.selector" $id | nindent 4 }}
  ports:
    - name: cache
      port: 7600
---
# A StatefulSet stops the old server first, which frees the folder's lock for the new one.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-cache
  labels:
    {{- include "pdtransfer.labels" $id | nindent 4 }}
spec:
  replicas: {{ $cache.replicas }}
  serviceName: {{ .Release.Name }}-cache
  selector:
    matchLabels:
      {{- include "pdtransfer.selector" $id | nindent 6 }}
  template:
    {{- include "pdtransfer.pod" (append $id $cache) | nindent 4 }}
      containers:
        - name: cache
          image: {{ $cache.image | default .Values.engine.image | required "set cache.image or engine.image" | quote }}
          command: [pdtransfer, cache, serve]
          args:
            - --address=0.0.0.0:7600
            - --metrics-port=8000
            - --ram={{ $cache.ram }}
            {{- with $cache.disk.size }}
            - --disk=/var/cache/pdtransfer
            - --disk-size={{ . }}
            {{- end }}
            {{- with $cache.remote }}
            - {{ print "--remote=" . | quote }}
            {{- end }}
          env:
            - name: PDTRANSFER_PD_SECRET_FILE
              value: /etc/pdtransfer/secret
            {{- if $cache.remote }}
            # The image has a Mooncake there that needs no GPU driver.
            - name: PYTHONPATH
              value: /opt/mooncake
            {{- end }}
            {{- range $cache.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - name: cache
              containerPort: 7600
            - name: http
              containerPort: 8000
          # The metrics' port opens once the disk has been scanned.
          startupProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
          resources: {{ toJson $cache.resources }}
          securityContext: {{ include "pdtransfer.securityContext" $cache }}
          volumeMounts:
            {{- include "pdtransfer.secretMount" $ | nindent 12 }}
            {{- if $cache.disk.size }}
            - name: disk
              mountPath: /var/cache/pdtransfer
            {{- end }}
      volumes:
        {{- include "pdtransfer.secretVolume" $ | nindent 8 }}
  {{- if $cache.disk.size }}
  volumeClaimTemplates:
    - metadata:
        name: disk
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $cache.disk.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $cache.disk.claimSize }}
  {{- end }}
{{- end }}
