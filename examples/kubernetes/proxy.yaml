# Checked against the Kubernetes schema, and by loading the settings. Not applied to a cluster.
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector:
    app: proxy
  ports:
    - name: http
      port: 80
      targetPort: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: proxy
spec:
  replicas: 2
  selector:
    matchLabels:
      app: proxy
  template:
    metadata:
      labels:
        app: proxy
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75 # Above the preStop pause plus --drain-timeout.
      containers:
        - name: proxy
          image: registry.example.com/vllm-pdtransfer:latest # Yours, with pdtransfer.
          command: [pdtransfer, proxy]
          args:
            - --host=0.0.0.0
            - --proxy-host=0.0.0.0 # Each prefiller is told this pod's own address.
            - --proxy-port=7500
            - --secret-file=/etc/pdtransfer/secret
            - --prefiller=dns+http://prefillers:8000
            - --decoder=dns+http://decoders:8000
          readinessProbe:
            httpGet:
              path: /health
              port: 8000
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
          volumeMounts:
            - name: secret
              mountPath: /etc/pdtransfer
              readOnly: true
      volumes:
        - name: secret
          secret:
            secretName: pdtransfer
