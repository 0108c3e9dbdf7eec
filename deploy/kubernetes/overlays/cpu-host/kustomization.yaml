# Each pod is a whole mesh: a router and two ranks in one container, where they can share memory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base/router]
images:
  - { name: headway, newName: headway, newTag: cpu } # Where you pushed it.
patches:
  - target: { kind: Deployment, name: headway-router }
    patch: |
      - { op: add, path: /metadata/labels, value: { headway/mesh: whole } }
      - { op: replace, path: /spec/template/spec/containers/0/name, value: mesh }
      - { op: replace, path: /spec/template/spec/containers/0/command, value: [headway, serve] }
      - { op: replace, path: /spec/template/spec/containers/0/args, value: [--ranks, "2"] }
      - { op: test, path: /spec/template/spec/containers/0/env/1/name, value: NVIDIA_VISIBLE_DEVICES }
      - { op: remove, path: /spec/template/spec/containers/0/env/1 }
      - op: add # The mesh secret, since the ranks listen only on the pod's loopback.
        path: /spec/template/spec/containers/0/env/1/valueFrom/secretKeyRef/optional
        value: true
      - op: replace # Both ranks, each with room for the other's experts, and the other services.
        path: /spec/template/spec/containers/0/resources
        value: { limits: { cpu: "8", memory: 14Gi } }
      - op: replace # An hour, to download and load.
        path: /spec/template/spec/containers/0/startupProbe
        value: { httpGet: { path: /ready, port: http }, periodSeconds: 5, failureThreshold: 720 }
      - op: replace # The launcher restarts a router that has died, so give it the time.
        path: /spec/template/spec/containers/0/livenessProbe
        value: { httpGet: { path: /health, port: http }, timeoutSeconds: 5, failureThreshold: 12 }
      - { op: replace, path: /spec/template/spec/volumes/0/emptyDir/sizeLimit, value: 20Gi }
