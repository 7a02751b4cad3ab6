{{- range $name, $role := dict "prefiller" "kv_producer" "decoder" "kv_consumer" }}
{{- $id := list $ $name }}
{{- $side := include "pdtransfer.side" $id | fromYaml }}

{{- $where := printf "engine.args or %s.args" $name }}
{{- include "pdtransfer.refuseFlags" (list $where $side.args (list "--host" "--port" "--kv-transfer-config") "the chart sets it") }}
{{- include "pdtransfer.refuseFlags" (list $where $side.args (list "--tensor-parallel-size" "-tp") "set tensorParallelSize") }}
{{- include "pdtransfer.refuseFlags" (list $where $side.args (list "--disable-log-stats") "draining reads vLLM's metrics") }}
{{- range $key, $_ := $side.settings }}
{{- if has (lower $key | replace "-" "_") (list "pd_role" "pd_peer_host" "pd_secret" "pd_secret_file") }}
{{- fail (printf "engine.settings or %s.settings: leave out %s: the chart sets it" $name $key) }}
{{- end }}
{{- end }}
{{- if not (or $side.rollingUpdate.maxSurge $side.rollingUpdate.maxUnavailable) }}
{{- fail (printf "%s.rollingUpdate: maxSurge and maxUnavailable cannot both be 0" $name) }}
{{- end }}

{{- $settings := deepCopy $side.settings }}
{{- if $.Values.cache.enabled }}
{{- $settings = merge $settings (dict "pd_cache_address" (print $.Release.Name "-cache:7600")) }}
{{- end }}
{{- $transfer := dict "kv_connector" "PDTransferConnector" "kv_role" $role "kv_load_failure_policy" "recompute" "kv_connector_extra_config" $settings }}
{{- $gpus := dict "limits" (dict "nvidia.com/gpu" $side.tensorParallelSize) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels:
    {{- include "pdtransfer.labels" $id | nindent 4 }}
spec:
  # Headless: the name resolves to each pod that is ready and is not terminating.
  clusterIP: None
  selector:
    {{- include "pdtransfer.selector" $id | nindent 4 }}
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels:
    {{- include "pdtransfer.labels" $id | nindent 4 }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ int $side.replicas }}
  {{- end }}
  minReadySeconds: {{ int $side.minReadySeconds }}
  progressDeadlineSeconds: {{ add $side.startupSeconds $side.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $side.rollingUpdate }}
  selector:
    matchLabels:
      {{- include "pdtransfer.selector" $id | nindent 6 }}
  template:
    {{- include "pdtransfer.pod" (append $id $side) | nindent 4 }}
      # The hook's time counts against this. The rest is for vLLM to stop.
      terminationGracePeriodSeconds: {{ add $side.drain.settleSeconds $side.drain.timeoutSeconds 30 }}
      containers:
        - name: vllm
          image: {{ required "set engine.image to one built from deploy/docker/engine.Dockerfile" $side.image | quote }}
          command: [vllm, serve]
          args:
            - {{ required "set model to what vLLM should serve" $.Values.model | quote }}
            - --port=8000
            - --tensor-parallel-size={{ int $side.tensorParallelSize }}
            - --kv-transfer-config
            - {{ toJson $transfer | quote }}
            {{- range $side.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: PDTRANSFER_PD_PEER_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: PDTRANSFER_PD_SECRET_FILE
              value: /etc/pdtransfer/secret
            {{- range $side.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8000
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $side.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 12
          lifecycle:
            preStop:
              exec:
                command:
                  - python3
                  - -c
                  - {{ $.Files.Get "files/drain.py" | toJson }}
                  - --port=8000
                  - --settle={{ int $side.drain.settleSeconds }}
                  - --timeout={{ int $side.drain.timeoutSeconds }}
          resources: {{ mergeOverwrite $gpus $side.resources | toJson }}
          securityContext: {{ include "pdtransfer.securityContext" $side }}
          volumeMounts:
            {{- include "pdtransfer.secretMount" $ | nindent 12 }}
            - name: shm
              mountPath: /dev/shm
            {{- range $side.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "pdtransfer.secretVolume" $ | nindent 8 }}
        - name: shm
          emptyDir:
            medium: Memory
        {{- range $side.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
