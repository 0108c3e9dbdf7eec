# Tells Kustomize where a LeaderWorkerSet names the ConfigMap, whose name has a hash.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name
