# Mutual TLS between the services, from the Secret headway-mesh-tls: ca.crt, and a tls.crt and
# tls.key for the DNS name "headway", good for servers and clients. A renewed one needs no restart.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: headway
    behavior: merge
    literals:
      - HEADWAY_MESH_CERT=/mesh-tls/tls.crt
      - HEADWAY_MESH_KEY=/mesh-tls/tls.key
      - HEADWAY_MESH_CA=/mesh-tls/ca.crt
patches:
  - target: { kind: Deployment|StatefulSet }
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: { name: mesh-tls, secret: { secretName: headway-mesh-tls } }
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: { name: mesh-tls, mountPath: /mesh-tls, readOnly: true }
  - target: { kind: StatefulSet }
    patch: |
      - op: add
        path: /spec/template/spec/containers/1/volumeMounts
        value: [{ name: mesh-tls, mountPath: /mesh-tls, readOnly: true }]
  - target: { kind: LeaderWorkerSet }
    patch: |
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/volumes/-
        value: { name: mesh-tls, secret: { secretName: headway-mesh-tls } }
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/volumeMounts/-
        value: { name: mesh-tls, mountPath: /mesh-tls, readOnly: true }
      - op: add
        path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/1/volumeMounts
        value: [{ name: mesh-tls, mountPath: /mesh-tls, readOnly: true }]
