# A Ray cluster of GPU workers, and a server that uses it. docs/cluster.md says how to apply it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mixwell-ray-environment
data:
  RAY_USAGE_STATS_ENABLED: "0"
  # Ray reports once that statistics are off.
  RAY_USAGE_STATS_REPORT_URL: http://127.0.0.1:1
---
# Without this file in its home, the head asks the clouds' metadata services where it is.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mixwell-ray-home
data:
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mixwell-ray
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      resources: &no-tpus '"{\"TPU\": 0}"'
    template:
      metadata:
        labels: &member {app.kubernetes.io/part-of: mixwell-ray}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: &image mixwell-ray:0.2.0
            envFrom: &quiet
              - configMapRef: {name: mixwell-ray-environment}
            # Each worker's wait-gcs-ready container needs these. KubeRay gives it `env`, and not `envFrom`.
            env: &environment
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: mixwell-ray-token, key: RAY_AUTH_TOKEN}}
            ports:
              - {name: gcs-server, containerPort: 6379}
            # KubeRay's own probes need the dashboard.
            readinessProbe: &head-probe {tcpSocket: {port: 6379}, initialDelaySeconds: 10, failureThreshold: 12}
            livenessProbe: *head-probe
            resources:
              limits: {cpu: "2", memory: 8Gi}
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - name: home
                mountPath: /var/cache/mixwell/ray_bootstrap_config.yaml
                subPath: ray_bootstrap_config.yaml
        volumes:
          - {name: home, configMap: {name: mixwell-ray-home}}
  workerGroupSpecs:
    # One GPU to a pod keeps each part of a split fit on its card between iterations.
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
      rayStartParams:
        num-cpus: "1"
        num-gpus: "1"
        node-manager-port: "6380"
        resources: *no-tpus
      template:
        metadata:
          labels: *member
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *pod-security
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              envFrom: *quiet
              env: *environment
              readinessProbe: &worker-probe {tcpSocket: {port: 6380}, initialDelaySeconds: 10, failureThreshold: 12}
              livenessProbe: *worker-probe
              resources:
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
              securityContext: *container-security
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mixwell-ray-server
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mixwell-ray-server
spec:
  # A state folder has one server.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: mixwell-ray-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mixwell-ray-server, app.kubernetes.io/part-of: mixwell-ray}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: mixwell
          image: mixwell-ray:0.2.0
          # The pod joins as a node that takes no units, and keeps its GPU for the calls that are not spread.
          command: [tini, --, sh, -c]
          args:
            - >-
              ray start --address "$MIXWELL_RAY" --num-cpus 0 --num-gpus 0 --resources '{"TPU": 0}'
              && exec mixwell serve
          envFrom:
            - configMapRef: {name: mixwell-ray-environment}
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: mixwell-ray-token, key: RAY_AUTH_TOKEN}}
            # How often a unit is repeated after Ray has killed it for memory. This is the server's default.
            - {name: RAY_task_oom_retries, value: "3"}
            - {name: MIXWELL_RAY, value: "mixwell-ray-head-svc:6379"}
            # With `auto`, a server that started before any worker would look for CPUs.
            - {name: MIXWELL_RAY_DEVICE, value: cuda}
            - {name: MIXWELL_TOKEN_FILE, value: /etc/mixwell/tokens/tokens}
            - {name: OMP_NUM_THREADS, value: "4"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          startupProbe: {grpc: {port: 50052}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 300}
          readinessProbe: {grpc: {port: 50052}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50052}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            limits: {cpu: "4", memory: 64Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/mixwell, subPath: state}
            - {name: data, mountPath: /var/cache/mixwell, subPath: cache}
            - {name: objects, mountPath: /dev/shm}
            - {name: tokens, mountPath: /etc/mixwell/tokens, readOnly: true}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: mixwell-ray-server}}
        - {name: objects, emptyDir: {medium: Memory}}
        - {name: tokens, secret: {secretName: mixwell-tokens, defaultMode: 288}} # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: mixwell-ray-server
spec:
  selector: {app.kubernetes.io/name: mixwell-ray-server}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: metrics, port: 9464}
---
# Whoever can use Ray's ports can run code on the workers, and read every owner's data.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mixwell-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: mixwell-ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: mixwell-ray}
    - ports:
        - {port: 50051}
        - {port: 9464}
