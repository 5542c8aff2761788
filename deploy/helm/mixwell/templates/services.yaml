apiVersion: v1
kind: Service
metadata:
  name: {{ include "mixwell.name" . }}
  labels: {{- include "mixwell.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "mixwell.selector" . | nindent 4 }}
  ports:
    - {name: {{ if .Values.tls.secret }}tls{{ else }}grpc{{ end }}, port: {{ .Values.service.port }}, targetPort: grpc}
---
# Apart from the other, so that a load balancer does not publish the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "mixwell.name" . }}-metrics
  labels: {{- include "mixwell.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  selector: {{- include "mixwell.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
