apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: crawlgate
  namespace: crawlgate
spec:
  replicas: 2
  serviceName: crawlgate-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: crawlgate }
  template:
    metadata:
      labels: { app.kubernetes.io/name: crawlgate }
    spec:
      automountServiceAccountToken: false
      # The Service's variables would start with CRAWLGATE_, as settings do.
      enableServiceLinks: false
      # The pause before a stop, then up to 20 s of draining.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: crawlgate }
      containers:
        - name: gate
          image: crawlgate
          env:
            - { name: CRAWLGATE_CONFIG, value: /etc/crawlgate/settings/gate.toml }
            # The gate must own its state directory, and a volume's top belongs to root.
            - { name: CRAWLGATE_STATE_DIR, value: /var/lib/crawlgate/state }
          ports:
            - { name: proxy, containerPort: 3128 }
            - { name: admin, containerPort: 3129 }
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz: a restart mends neither Valkey nor a full disk.
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # Connections keep coming until every node has heard that the pod is going.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            # cache.memory_size is 256 MiB of this.
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/crawlgate }
            - { name: settings, mountPath: /etc/crawlgate/settings, readOnly: true }
            - { name: secrets, mountPath: /etc/crawlgate/secrets, readOnly: true }
            - { name: ca, mountPath: /etc/crawlgate/ca, readOnly: true }
      volumes:
        - name: settings
          configMap: { name: crawlgate-settings }
        - name: secrets
          secret: { secretName: crawlgate, defaultMode: 0440 }
        - name: ca
          secret: { secretName: crawlgate-ca, defaultMode: 0440 }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          # cache.disk_size and journal.max_size are 10 GiB each.
          requests: { storage: 25Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: crawlgate
  namespace: crawlgate
spec:
  selector: { app.kubernetes.io/name: crawlgate }
  ports:
    - { name: proxy, port: 3128, targetPort: proxy }
---
apiVersion: v1
kind: Service
metadata:
  name: crawlgate-pods
  namespace: crawlgate
spec:
  clusterIP: None
  # The metrics of a gate that is not ready say why.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: crawlgate }
  ports:
    - { name: admin, port: 3129, targetPort: admin }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: crawlgate
  namespace: crawlgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: crawlgate }
