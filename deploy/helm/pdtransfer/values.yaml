# What `vllm serve` loads: a name on the hub, or a path in one of engine.volumes. Required.
model: ""

imagePullSecrets: []

# The output of `pdtransfer keygen`. Give one of the two.
secret:
  existingSecret: "" # A Secret of yours, with the key `secret`.
  value: "" # As in --set-file secret.value=FILE. The chart then makes the Secret.

# For both sides. `prefiller` and `decoder` take the same keys: their maps are merged into these,
# their lists are appended, and their other values win.
engine:
  image: "" # Built from deploy/docker/engine.Dockerfile. Required.
  replicas: 2 # With autoscaling, the fewest.
  maxReplicas: 8 # With autoscaling, the most.
  tensorParallelSize: 1 # Also the number of GPUs, unless resources.limits has nvidia.com/gpu.
  args: [] # More flags for `vllm serve`.
  settings: {} # pdtransfer's, such as pd_buffer_size: 2GiB.
  env: []
  resources: {}
  securityContext: {} # The container's. With an RDMA device in resources.limits, it adds IPC_LOCK.
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  startupSeconds: 1800 # To fetch, load and compile the model.
  # A rollout stops an old engine once the new one has been ready this long. By then the proxy
  # must have found it in DNS and tried it.
  minReadySeconds: 60
  # Needs spare GPUs for one engine. Without them, set maxSurge: 0 and maxUnavailable: 1.
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0
  drain:
    # Until then the proxy may still send requests. Keep it above the cluster's DNS cache time
    # plus the proxy's --health-interval.
    settleSeconds: 40
    timeoutSeconds: 300 # From then on, how long requests get to finish.
prefiller: {}
decoder: {}

proxy:
  image: "" # Built from deploy/docker/proxy.Dockerfile. Required.
  replicas: 2
  args: [] # More flags for `pdtransfer proxy`, such as --max-requests=4096.
  env: []
  resources:
    requests:
      cpu: "1"
      memory: 1280Mi # Bodies and answers may take --max-bytes-in-flight, which is 1GiB.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  service:
    type: ClusterIP
    port: 80
  drain:
    settleSeconds: 5 # For the service to stop sending, before SIGTERM closes the port.
    timeoutSeconds: 300 # --drain-timeout

# Engines reach their server through NIXL.
cache:
  enabled: false
  replicas: 1 # More need `remote`.
  # The master of a Mooncake Store that you run, such as "mooncake:50051?lend=64Gi".
  # Count what is lent in resources.requests.memory.
  remote: ""
  image: "" # By default engine.image.
  ram: 16Gi # The RAM tier. Keep resources.requests.memory above it.
  disk:
    size: "" # The SSD tier, such as 900Gi. Without it there is none.
    claimSize: "" # Its volume. Leave room for the file system.
    storageClassName: ""
  env: []
  resources:
    requests:
      cpu: "2"
      memory: 18Gi
  securityContext: {} # As for an engine.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# Each side follows the proxies' pdtransfer_proxy_engines_needed. It needs monitoring.podMonitor.
autoscaling:
  enabled: false
  # `hpa` needs an adapter that serves that series as an external metric. `keda` needs KEDA.
  kind: hpa
  prometheus: "" # For KEDA, such as http://prometheus-operated.monitoring:9090.
  scaleDownSeconds: 300 # A side shrinks only to the most that it has needed for so long.

# One each for the proxy, the prefillers and the decoders.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Besides the release's own pods, only these may connect. Each list has NetworkPolicy peers, such as
# {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: apps}}}.
networkPolicy:
  enabled: true
  clients: [] # To the proxy's HTTP port. With none listed, anyone may.
  # To every pod's HTTP port. With none listed, monitoring.podMonitor admits the pods labelled
  # app.kubernetes.io/name: prometheus in the namespace `monitoring`.
  prometheus: []
  remoteStore: [] # To the cache servers: the other nodes and clients of cache.remote.

monitoring:
  podMonitor: false # These two need the Prometheus Operator.
  prometheusRule: false
  dashboard: false # A ConfigMap for Grafana's sidecar.
  interval: 15s
  labels: {} # Those by which your Prometheus selects monitors and rules.
