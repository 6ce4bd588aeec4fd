{{- if not .Values.apiKey.existingSecret }}
{{- $kept := dig "data" "api-key" "" (lookup "v1" "Secret" .Release.Namespace (include "sdtriton.keySecret" .)) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "sdtriton.metadata" (list . "key") | nindent 2 }}
data:
  api-key: {{ b64enc .Values.apiKey.value | default $kept | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
