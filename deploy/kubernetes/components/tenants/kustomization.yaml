# Routers take their keys from tenants.toml in the Secret headway-secrets, in place of HEADWAY_API_KEY.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: headway-router }
      spec:
        template:
          spec:
            volumes:
              - { name: secrets, secret: { items: [{ key: tenants.toml, path: tenants.toml }] } }
  - target: { kind: Deployment, name: headway-router }
    patch: |
      - { op: test, path: /spec/template/spec/containers/0/env/0/name, value: HEADWAY_API_KEY_FILE }
      - op: replace
        path: /spec/template/spec/containers/0/env/0
        value: { name: HEADWAY_TENANTS, value: /secrets/tenants.toml }
