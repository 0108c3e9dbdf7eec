# Two routers and one group of two CPU ranks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - { name: headway, newName: headway, newTag: cpu } # Where you pushed it.
