# All that the autoscaler may do: create, list and delete pods in this namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: aliquot-autoscaler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aliquot-autoscaler
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aliquot-autoscaler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: aliquot-autoscaler
subjects:
  - kind: ServiceAccount
    name: aliquot-autoscaler
