# The autoscaler and its node types. Replace both `image: aliquot` with the image that you built and pushed.
apiVersion: v1
kind: ConfigMap
metadata:
  name: aliquot-config
data:
  cluster.yaml: |
    address: aliquot-head:7379
    idle_timeout_s: 120
    provider:
      type: kubernetes
      image: aliquot
    node_types:
      gpu2:
        resources: {CPU: 4, GPU: 2, memory: 16GiB}
        max_workers: 4
        pod:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            securityContext:
              runAsNonRoot: true
              seccompProfile: {type: RuntimeDefault}
            containers:
              - securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aliquot-autoscaler
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: aliquot-autoscaler
  template:
    metadata:
      labels:
        app: aliquot-autoscaler
    spec:
      serviceAccountName: aliquot-autoscaler
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: autoscaler
          image: aliquot
          command: [aliquot, autoscale, /run/config/cluster.yaml]
          env:
            - name: ALIQUOT_TOKEN
              valueFrom:
                secretKeyRef: {name: aliquot-token, key: token}
          resources:
            requests: {cpu: 200m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /run/config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: aliquot-config}
