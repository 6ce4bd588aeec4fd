{{- $command := list "sh" "-c" (.Files.Get "scripts/export.sh") "export" (include "sdtriton.folder" .) }}
{{- if not .Values.export.upload }}
{{- $command = concat $command (list (print "--model=" .Values.export.model) (print "--target=" .Values.target)) }}
{{- $command = concat $command (ternary (list "--defer-build") (list) (eq .Values.target "cuda")) .Values.export.flags }}
{{- end -}}
apiVersion: batch/v1
kind: Job
metadata:
  # A job can't be changed, so each release has its own. It ends at once if its export is there already.
  name: {{ .Release.Name }}-export-{{ .Release.Revision }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sdtriton.selector" (list . "export") | nindent 4 }}
spec:
  backoffLimit: 1
  # `ops deploy kubernetes` knows by this that the volume can't be written to.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {containerName: check-volume, operator: In, values: [77]}
  template:
    metadata:
      labels:
        {{- include "sdtriton.selector" (list . "export") | nindent 8 }}
    spec:
      {{- include "sdtriton.pod" . | nindent 6 }}
      restartPolicy: Never
      {{- include "sdtriton.exportNodes" . | nindent 6 }}
      initContainers:
        {{- if .Values.models.takeOwnership }}
        - name: take-ownership
          image: {{ .Values.image | quote }}
          # If the storage refuses even root, the next container says what to do.
          command: [sh, -c, chown 1000:1000 /srv/volume || true]
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          {{- include "sdtriton.smallResources" . | nindent 10 }}
          volumeMounts:
            - {name: models, mountPath: /srv/volume}
        {{- end }}
        - name: check-volume
          {{- include "sdtriton.container" . | nindent 10 }}
          command: {{ include "sdtriton.command" (list "sh" "-c" (.Files.Get "scripts/check-volume.sh") "check-volume" "/srv/volume") }}
          {{- include "sdtriton.smallResources" . | nindent 10 }}
          volumeMounts:
            - {name: models, mountPath: /srv/volume}
      containers:
        - name: export
          {{- include "sdtriton.container" . | nindent 10 }}
          command: {{ include "sdtriton.command" $command }}
          env:
            - {name: HF_HOME, value: /srv/volume/downloads}
            {{- if .Values.export.hfToken }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ .Release.Name }}-export, key: hf-token}
            {{- end }}
          {{- if not .Values.export.upload }}
          resources: {{ toJson .Values.export.resources }}
          {{- end }}
          volumeMounts:
            - {name: models, mountPath: /srv/volume}
      volumes:
        {{- include "sdtriton.volume" . | nindent 8 }}
{{- if .Values.export.hfToken }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "sdtriton.metadata" (list . "export") | nindent 2 }}
data:
  hf-token: {{ b64enc .Values.export.hfToken }}
{{- end }}
