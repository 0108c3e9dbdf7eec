# A prefill group of one CPU rank, and a decode group of two.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base/router, prefill, decode]
images:
  - { name: headway, newName: headway, newTag: cpu } # Where you pushed it.
