# The head and the autoscaler. Replace both `image: aliquot` with the image that you built and pushed.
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
apiVersion: v1
kind: Service
metadata:
  name: aliquot-head
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: aliquot-head
  ports:
    - port: 7379
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aliquot-head
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: aliquot-head
  template:
    metadata:
      labels:
        app: aliquot-head
    spec:
      serviceAccountName: aliquot-autoscaler
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: head
          image: aliquot
          # With no CPUs here, work that asks for any cannot slow the head down.
          command: [sh, -ec]
          args:
            - |
              aliquot start --head --host "$POD_IP" --num-cpus 0 --num-gpus 0
              exec aliquot autoscale /run/config/cluster.yaml
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: ALIQUOT_TOKEN
              valueFrom:
                secretKeyRef: {name: aliquot-token, key: token}
            - name: ALIQUOT_ADDRESS
              value: aliquot-head:7379
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /run/config, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: aliquot-config}
        - name: shm
          emptyDir: {medium: Memory}
