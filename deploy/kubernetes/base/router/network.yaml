# Routers take calls from this namespace, from namespaces labelled headway/clients=true, and from
# the namespace `monitoring`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headway-routers
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: headway, app.kubernetes.io/component: router }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector: { matchLabels: { headway/clients: "true" } }
      ports: [{ port: 50051 }, { port: 8000 }]
    - from:
        - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } }
      ports: [{ port: 8000 }]
---
# Only the mesh may call the ranks: the mesh secret covers neither their metrics nor NCCL.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headway-ranks
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: headway, app.kubernetes.io/component: rank }
  policyTypes: [Ingress]
  ingress:
    - from: # On any port: NCCL picks its own. Without it, 50200 and 50300 are enough.
        - podSelector:
            matchLabels: { app.kubernetes.io/name: headway, app.kubernetes.io/component: rank }
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: headway, app.kubernetes.io/component: router }
      ports: [{ port: 50100 }]
    - from:
        - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } }
      ports: [{ port: 9100 }, { port: 9200 }]
