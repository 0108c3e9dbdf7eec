# Routers, and one group of two ranks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [router, group]
