{{- $id := list $ "proxy" }}
{{- $proxy := .Values.proxy }}
{{- include "pdtransfer.refuseFlags" (list "proxy.args" $proxy.args (list "--host" "--port" "--proxy-host" "--proxy-port" "--secret-file") "the chart sets it") }}
{{- include "pdtransfer.refuseFlags" (list "proxy.args" $proxy.args (list "--drain-timeout") "set proxy.drain.timeoutSeconds") }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-proxy
  labels:
    {{- include "pdtransfer.labels" $id | nindent 4 }}
spec:
  type: {{ $proxy.service.type }}
  selector:
    {{- include "pdtransfer.selector" $id | nindent 4 }}
  ports:
    - name: http
      port: {{ int $proxy.service.port }}
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-proxy
  labels:
    {{- include "pdtransfer.labels" $id | nindent 4 }}
spec:
  replicas: {{ int $proxy.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "pdtransfer.selector" $id | nindent 6 }}
  template:
    {{- include "pdtransfer.pod" (append $id $proxy) | nindent 4 }}
      terminationGracePeriodSeconds: {{ add $proxy.drain.settleSeconds $proxy.drain.timeoutSeconds 10 }}
      containers:
        - name: proxy
          image: {{ required "set proxy.image to one built from deploy/docker/proxy.Dockerfile" $proxy.image | quote }}
          command: [pdtransfer, proxy]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --proxy-host=0.0.0.0 # Each prefiller is told this pod's own address.
            - --proxy-port=7500
            - --secret-file=/etc/pdtransfer/secret
            - --prefiller=dns+http://{{ .Release.Name }}-prefiller:8000
            - --decoder=dns+http://{{ .Release.Name }}-decoder:8000
            - --drain-timeout={{ int $proxy.drain.timeoutSeconds }}
            {{- range $proxy.args }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson $proxy.env }}
          ports:
            - name: http
              containerPort: 8000
            - name: reports
              containerPort: 7500
          # /health fails while no decoder is ready, which a restart of the proxy would not mend.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int $proxy.drain.settleSeconds | quote }}]
          resources: {{ toJson $proxy.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            {{- include "pdtransfer.secretMount" $ | nindent 12 }}
      volumes:
        {{- include "pdtransfer.secretVolume" $ | nindent 8 }}
