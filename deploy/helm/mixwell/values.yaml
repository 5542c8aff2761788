image:
  # Build the Dockerfile, push the image to your registry, and name it here.
  repository: localhost/mixwell
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# cuda or cpu. With cuda the pod is given one gpuResource, and exits if it cannot use it.
device: cuda
gpuResource: nvidia.com/gpu
# Such as nvidia, where that is not the nodes' default runtime.
runtimeClassName: ""

auth:
  # Each owner gets a random token, which upgrades keep. Empty, with no existingSecret, means no tokens.
  owners: [admin]
  # Instead, a Secret of yours, whose key `tokens` holds lines of OWNER:TOKEN.
  existingSecret: ""
  # Needed to run with neither tokens nor tls.clientCaSecret.
  allowUnauthenticated: false

tls:
  # A Secret with tls.crt and tls.key. Without one, calls and tokens travel in plain text.
  secret: ""
  # A Secret with ca.crt. Clients must then show a certificate that it signed.
  clientCaSecret: ""

# One volume holds the state and up to 1 GiB of compiled kernels. Uninstalling leaves it.
persistence:
  # If false, both end with the pod.
  enabled: true
  size: 50Gi
  storageClass: ""
  existingClaim: ""

# Delete resources that have not been used for this long, such as 30d. By default they are kept.
ttl: ""
# How long running calls may go on after SIGTERM. The pod gets 30 s more, to checkpoint.
graceSeconds: 5
logLevel: info
# More variables for the server. Every flag has one.
extraEnv: []

service:
  type: ClusterIP
  port: 50051
  annotations: {}

resources:
  requests:
    # Also the number of CPU threads.
    cpu: 4
    memory: 8Gi
  limits:
    memory: 32Gi

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  interval: 15s
  # The labels by which your Prometheus selects monitors and rules.
  labels: {}

podAnnotations: {}
nodeSelector: {}
affinity: {}
tolerations: []
