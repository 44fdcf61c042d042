# The head, with a volume for its journal. Replace `image: aliquot` with the image that you built and pushed.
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
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: aliquot-journal
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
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
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: head
          image: aliquot
          command: [aliquot, start, --head, --block]
          args:
            - --host=$(POD_IP)
            - --journal=/var/lib/aliquot/journal
            # The nodes keep their work for this long without a head. A new pod must be up by then.
            - --node-lease=90
            # With no CPUs here, work that asks for any cannot slow the head down.
            - --num-cpus=0
            - --num-gpus=0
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
            - {name: journal, mountPath: /var/lib/aliquot}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: journal
          persistentVolumeClaim: {claimName: aliquot-journal}
        - name: shm
          emptyDir: {medium: Memory}
