apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../base/group]
labels:
  - pairs: { headway/group: decode, headway/role: decode }
    includeSelectors: true
patches:
  - target: { name: headway-ranks }
    patch: |
      - { op: replace, path: /metadata/name, value: headway-decode }
  - target: { kind: StatefulSet }
    patch: |
      - { op: replace, path: /spec/serviceName, value: headway-decode }
      - { op: replace, path: /spec/replicas, value: 2 }
      - op: replace
        path: /spec/template/spec/containers/0/env/0
        value: { name: HEADWAY_RANKS, value: "2" }
