# One group. overlays/disaggregated shows how to make named copies.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [group.yaml]
