# Checked against the Kubernetes schema, and by loading the settings. Not applied to a cluster.
apiVersion: v1
kind: Service
metadata:
  name: decoders
spec:
  clusterIP: None # Headless: the name resolves to each ready pod.
  selector:
    app: decoder
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decoder
spec:
  replicas: 2
  selector:
    matchLabels:
      app: decoder
  template:
    metadata:
      labels:
        app: decoder
    spec:
      enableServiceLinks: false
      containers:
        - name: vllm
          image: registry.example.com/vllm-pdtransfer:latest # Yours, with vLLM and pdtransfer.
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args:
            - --port=8000
            - --kv-transfer-config
            - '{"kv_connector": "PDTransferConnector", "kv_role": "kv_consumer",
                "kv_load_failure_policy": "recompute"}'
          env:
            - name: PDTRANSFER_PD_ROLE
              value: receiver
            - name: PDTRANSFER_PD_BUFFER_SIZE
              value: 2GiB
            - name: PDTRANSFER_PD_PEER_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: PDTRANSFER_PD_SECRET_FILE
              value: /etc/pdtransfer/secret
          readinessProbe:
            httpGet:
              path: /health
              port: 8000
          resources:
            limits:
              nvidia.com/gpu: 1
          securityContext:
            capabilities:
              add: [IPC_LOCK] # RDMA pins the pool.
          volumeMounts:
            - name: secret
              mountPath: /etc/pdtransfer
              readOnly: true
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: secret
          secret:
            secretName: pdtransfer
        - name: shm
          emptyDir:
            medium: Memory
