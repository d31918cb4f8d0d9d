# What Dagster's K8sRunLauncher needs beyond rbac.yaml, to watch a run and to end it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: modelyard-run-launcher
rules:
  - apiGroups: [batch]
    resources: [jobs/status]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: modelyard-run-launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: modelyard-run-launcher}
subjects:
  - {kind: ServiceAccount, name: modelyard}
