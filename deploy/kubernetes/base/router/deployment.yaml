apiVersion: apps/v1
kind: Deployment
metadata:
  name: headway-router
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: headway, app.kubernetes.io/component: router }
  template:
    metadata:
      labels: { app.kubernetes.io/name: headway, app.kubernetes.io/component: router }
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
        - name: router
          image: headway:cpu
          command: [headway, router]
          args: [--schedulers, "headway-schedulers:50100"]
          envFrom:
            - configMapRef: { name: headway }
          env:
            - { name: HEADWAY_API_KEY_FILE, value: /secrets/api-key } # A file follows its Secret.
            - { name: NVIDIA_VISIBLE_DEVICES, value: void } # Or NVIDIA's images claim every GPU.
            - name: HEADWAY_MESH_SECRET
              valueFrom: { secretKeyRef: { name: headway-secrets, key: HEADWAY_MESH_SECRET } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: headway-secrets, key: HF_TOKEN, optional: true } }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # Until the Service has stopped sending it requests.
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tmp, mountPath: /tmp }
            - { name: secrets, mountPath: /secrets, readOnly: true }
      volumes:
        - { name: models, emptyDir: { sizeLimit: 1Gi } } # The tokenizer; no weights.
        - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
        - name: secrets
          secret: { secretName: headway-secrets, items: [{ key: HEADWAY_API_KEY, path: api-key }] }
