{{- $tokens := include "mixwell.tokenSecret" . }}
{{- $tls := .Values.tls }}
{{- if not (or $tokens $tls.clientCaSecret .Values.auth.allowUnauthenticated) }}
{{- fail "the server would have no authentication; set auth.owners, auth.existingSecret or tls.clientCaSecret, or else auth.allowUnauthenticated" }}
{{- end }}
{{- if and $tls.clientCaSecret (not $tls.secret) }}
{{- fail "tls.clientCaSecret needs the server's own certificate; set tls.secret" }}
{{- end }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if eq .Values.device "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource 1)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "mixwell.name" . }}
  labels: {{- include "mixwell.labels" . | nindent 4 }}
spec:
  # A state folder has one server. For more GPUs, install more releases.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "mixwell.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "mixwell.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.graceSeconds 30 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: mixwell
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # Puts a start-up error, such as a missing GPU, into `kubectl describe`.
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: MIXWELL_DEVICE, value: {{ .Values.device | quote }}}
            - {name: MIXWELL_GRACE, value: "{{ .Values.graceSeconds }}s"}
            - {name: MIXWELL_LOG_LEVEL, value: {{ .Values.logLevel | quote }}}
            {{- with .Values.ttl }}
            - {name: MIXWELL_TTL, value: {{ quote . }}}
            {{- end }}
            {{- if $tokens }}
            - {name: MIXWELL_TOKEN_FILE, value: /etc/mixwell/tokens/tokens}
            {{- end }}
            {{- if $tls.secret }}
            - {name: MIXWELL_TLS_CERT, value: /etc/mixwell/tls/tls.crt}
            - {name: MIXWELL_TLS_KEY, value: /etc/mixwell/tls/tls.key}
            {{- end }}
            {{- if $tls.clientCaSecret }}
            - {name: MIXWELL_TLS_CLIENT_CA, value: /etc/mixwell/client-ca/ca.crt}
            {{- end }}
            {{- if .Values.auth.allowUnauthenticated }}
            - {name: MIXWELL_ALLOW_UNAUTHENTICATED, value: "1"}
            {{- end }}
            {{- if dig "requests" "cpu" "" $resources }}
            # torch would start a thread for each core of the node.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu, divisor: "1"}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50052}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /var/lib/mixwell, subPath: state}
            - {name: data, mountPath: /var/cache/mixwell, subPath: cache}
            - {name: tmp, mountPath: /tmp}
            {{- $secrets := dict "tokens" $tokens "tls" $tls.secret "client-ca" $tls.clientCaSecret }}
            {{- range $volume, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $volume }}, mountPath: /etc/mixwell/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: data
          {{- if .Values.persistence.enabled }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (include "mixwell.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- range $volume, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 288} # 0440
        {{- end }}
        {{- end }}
      {{- $tolerations := .Values.tolerations | default list }}
      {{- if eq .Values.device "cuda" }}
      {{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
      {{- end }}
      {{- $placement := pick .Values "runtimeClassName" "nodeSelector" "affinity" }}
      {{- range $field, $value := merge $placement (dict "tolerations" $tolerations "imagePullSecrets" .Values.image.pullSecrets) }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
