# The routers, and whatever all groups share.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, services.yaml, disruption.yaml, network.yaml]
configMapGenerator:
  # Every container's environment. Any flag can go here: HEADWAY_MAX_QUEUE is --max-queue.
  # Its name gets a hash, so a container that restarts keeps the settings that its peers have.
  - name: headway
    literals:
      - HEADWAY_MODEL=ibm-granite/granite-3.1-1b-a400m-instruct
      - HEADWAY_HOST=0.0.0.0
      - HEADWAY_DRAIN_SECONDS=60
      - HEADWAY_LOG_FORMAT=json
      - HF_HOME=/models
      - XDG_CACHE_HOME=/models/.cache # The weights' digests then last as long as the weights.
      - HOME=/tmp
