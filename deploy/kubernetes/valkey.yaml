apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: valkey
  namespace: crawlgate
spec:
  replicas: 1
  serviceName: valkey
  selector:
    matchLabels: { app.kubernetes.io/name: valkey }
  template:
    metadata:
      labels: { app.kubernetes.io/name: valkey }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: valkey/valkey:8.1
          # Under half of the memory limit, since rewriting the append-only file can double what is used.
          command: [valkey-server, --dir, /data, --appendonly, "yes", --maxmemory, 400mb,
            --maxmemory-policy, noeviction, --requirepass, $(REDISCLI_AUTH)]
          env:
            # The name that valkey-cli reads, for the probe.
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: valkey, key: password }
          ports:
            - { name: valkey, containerPort: 6379 }
          livenessProbe:
            tcpSocket: { port: valkey }
          readinessProbe:
            exec: { command: [sh, -c, "valkey-cli ping | grep -qx PONG"] }
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
  namespace: crawlgate
spec:
  selector: { app.kubernetes.io/name: valkey }
  ports:
    - { name: valkey, port: 6379, targetPort: valkey }
