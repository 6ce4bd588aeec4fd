{{- /* Resumes Triton's deployment. It is a separate job, so that the pod that reads a model needs no service account. */}}
{{- if include "sdtriton.paused" . }}
{{- $name := print .Release.Name "-rollout" }}
{{- $deployment := print .Release.Name "-triton" }}
{{- $path := printf "/apis/apps/v1/namespaces/%s/deployments/%s" .Release.Namespace $deployment }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-{{ .Release.Revision }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sdtriton.selector" (list . "rollout") | nindent 4 }}
spec:
  template:
    metadata:
      labels:
        {{- include "sdtriton.selector" (list . "rollout") | nindent 8 }}
    spec:
      {{- include "sdtriton.pod" . | nindent 6 }}
      {{- include "sdtriton.exportNodes" . | nindent 6 }}
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      containers:
        - name: rollout
          {{- include "sdtriton.container" . | nindent 10 }}
          {{- $script := .Files.Get "scripts/resume.py" }}
          command: {{ include "sdtriton.command" (list "python" "-c" $script (include "sdtriton.folder" .) "/srv/account" $path) }}
          {{- include "sdtriton.smallResources" . | nindent 10 }}
          volumeMounts:
            - {name: models, mountPath: /srv/volume, readOnly: true}
            - {name: account, mountPath: /srv/account, readOnly: true}
      volumes:
        {{- include "sdtriton.volume" . | nindent 8 }}
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sdtriton.metadata" (list . "rollout") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "sdtriton.metadata" (list . "rollout") | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [deployments], resourceNames: [{{ $deployment }}], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "sdtriton.metadata" (list . "rollout") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
