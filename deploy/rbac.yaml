# All that modelyard needs of a cluster, within one namespace. The cluster tests run under this.
#   kubectl apply --namespace modelyard --filename deploy/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelyard
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: modelyard
rules:
  # Workers.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, delete]
  # A worker's task and its Hub token. No Secret is ever read.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, delete]
  # A Job with `training.nodes` has a policy that keeps other pods away from its own. It needs services too.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
  # Endpoints. Drop the form that you do not use. Only `shared_base` needs patch.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [create, get, list, delete, patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [create, get, list, delete]
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [create, get, list, delete, patch]
  # Progress, and the cause of a failure.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: modelyard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: modelyard}
subjects:
  - {kind: ServiceAccount, name: modelyard}
