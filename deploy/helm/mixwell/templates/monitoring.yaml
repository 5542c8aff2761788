{{- $labels := merge (include "mixwell.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "mixwell.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  # Gives job="mixwell", which the alerts and the dashboard select.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "mixwell.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "mixwell.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
{{- /* Each release watches its own server, so that one which has vanished is missed. */}}
{{- $own := printf "job=\"mixwell\", namespace=%q, service=\"%s-metrics\"" .Release.Namespace (include "mixwell.name" .) }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | replace "job=\"mixwell\"" $own | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mixwell.name" . }}-dashboard
  labels: {{- toYaml $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  mixwell.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
