{{- $enabled := .Values.podMonitor.enabled }}
{{- if eq (toString $enabled) "auto" }}
{{- $enabled = .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" }}
{{- end }}
{{- if $enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "sdtriton.metadata" (list . "triton") | nindent 2 }}
    {{- range $label, $value := .Values.podMonitor.labels }}
    {{ quote $label }}: {{ quote $value }}
    {{- end }}
spec:
  # This makes the `job` label `sdtriton`, as the alerts expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "sdtriton.selector" (list . "triton") | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
{{- end }}
