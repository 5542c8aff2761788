{{- if and .Values.auth.owners (not .Values.auth.existingSecret) }}
{{- $name := include "mixwell.tokenSecret" . }}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "mixwell.labels" . | nindent 4 }}
data:
  {{- $lines := list }}
  {{- range $owner := .Values.auth.owners }}
  {{- $key := printf "%s.token" $owner }}
  {{- $token := get $earlier $key | b64dec | default (randAlphaNum 43) }}
  {{- $lines = append $lines (printf "%s:%s\n" $owner $token) }}
  {{ quote $key }}: {{ b64enc $token | quote }}
  {{- end }}
  tokens: {{ join "" $lines | b64enc | quote }}
{{- end }}
