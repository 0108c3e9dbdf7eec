# Adds a group for every 8 waiting requests. prometheus-adapter needs this among its externalRules:
#
#   - seriesQuery: headway_requests_waiting
#     resources: { overrides: { namespace: { resource: namespace } } }
#     metricsQuery: max(avg_over_time(headway_requests_waiting{<<.LabelMatchers>>}[1m]))
#
# It takes the maximum, since every router reports the whole mesh.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: headway-groups
spec:
  scaleTargetRef: { apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: headway-groups }
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: External
      external:
        metric: { name: headway_requests_waiting }
        target: { type: AverageValue, averageValue: "8" }
  behavior: # A group takes minutes to load, and an empty queue does not mean an idle group.
    scaleUp:
      policies: [{ type: Pods, value: 2, periodSeconds: 120 }]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{ type: Pods, value: 1, periodSeconds: 600 }]
