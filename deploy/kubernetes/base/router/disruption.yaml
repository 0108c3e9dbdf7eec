apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headway-routers
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: headway, app.kubernetes.io/component: router }
---
# One evicted rank makes its whole group unready, so this lets one group go at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headway-ranks
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: headway, app.kubernetes.io/component: rank }
