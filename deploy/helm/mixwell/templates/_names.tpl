{{/* Short enough for a Service's name to take a suffix. */}}
{{- define "mixwell.name" -}}
{{- ternary .Release.Name (printf "%s-mixwell" .Release.Name) (contains "mixwell" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "mixwell.selector" -}}
app.kubernetes.io/name: mixwell
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "mixwell.labels" -}}
{{ include "mixwell.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Empty when tokens are off. */}}
{{- define "mixwell.tokenSecret" -}}
{{- if .Values.auth.existingSecret -}}
{{ .Values.auth.existingSecret }}
{{- else if .Values.auth.owners -}}
{{ include "mixwell.name" . }}-tokens
{{- end -}}
{{- end -}}
