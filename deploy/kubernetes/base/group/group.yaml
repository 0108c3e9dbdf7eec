# Peers must meet before they are ready, so their names resolve from the start.
apiVersion: v1
kind: Service
metadata:
  name: headway-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: headway, headway/group: ranks }
  ports:
    - { name: worker, port: 50200 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headway-ranks
spec:
  replicas: 2 # The worker's HEADWAY_RANKS must be the same.
  serviceName: headway-ranks
  podManagementPolicy: Parallel
  # Pods of one build and model can be deleted one at a time. A rolling update to another would
  # wedge: old peers refuse the new pod's fingerprint, so it is never ready.
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: { app.kubernetes.io/name: headway, headway/group: ranks }
  template:
    metadata:
      labels:
        app.kubernetes.io/name: headway
        app.kubernetes.io/component: rank
        headway/group: ranks # The StatefulSet and its Service are named headway-<group>.
        headway/role: mixed
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # More than HEADWAY_DRAIN_SECONDS.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: headway:cpu
          command: [headway, worker]
          args:
            - --rank
            - $(RANK)
            - --peers
            - headway-$(HEADWAY_GROUP)-{rank}.headway-$(HEADWAY_GROUP):50200
            - --http-port
            - "9200"
          envFrom:
            - configMapRef: { name: headway }
          env:
            - { name: HEADWAY_RANKS, value: "2" }
            - name: HEADWAY_MESH_SECRET
              valueFrom: { secretKeyRef: { name: headway-secrets, key: HEADWAY_MESH_SECRET } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: headway-secrets, key: HF_TOKEN, optional: true } }
            - name: HEADWAY_GROUP
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['headway/group']" } }
            - name: HEADWAY_ROLE
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['headway/role']" } }
            - name: RANK
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" } }
          ports:
            - { name: worker, containerPort: 50200 }
            - { name: exchange, containerPort: 50300 }
            - { name: worker-http, containerPort: 9200 }
          startupProbe:
            httpGet: { path: /started, port: worker-http }
            periodSeconds: 5
            failureThreshold: 720 # An hour, to download and load.
          readinessProbe: # It is a member of its group, and the group can run steps.
            httpGet: { path: /ready, port: worker-http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: worker-http }
            timeoutSeconds: 5
          resources: # Threads, the KV pool and the room for a lost rank's experts follow these.
            limits: { cpu: "4", memory: 6Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tmp, mountPath: /tmp }
        - name: scheduler
          image: headway:cpu
          command: [headway, scheduler]
          args: [--rank, $(RANK), --worker, "127.0.0.1:50200", --http-port, "9100"]
          envFrom:
            - configMapRef: { name: headway }
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: void } # Only the worker needs a GPU.
            - name: HEADWAY_MESH_SECRET
              valueFrom: { secretKeyRef: { name: headway-secrets, key: HEADWAY_MESH_SECRET } }
            - name: HEADWAY_GROUP
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['headway/group']" } }
            - name: HEADWAY_ROLE
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['headway/role']" } }
            - name: RANK
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" } }
          ports:
            - { name: scheduler, containerPort: 50100 }
            - { name: scheduler-http, containerPort: 9100 }
          startupProbe:
            httpGet: { path: /started, port: scheduler-http }
            periodSeconds: 5
            failureThreshold: 24
          readinessProbe:
            httpGet: { path: /ready, port: scheduler-http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: scheduler-http }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
  volumeClaimTemplates:
    - metadata: { name: models }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 20Gi } }
