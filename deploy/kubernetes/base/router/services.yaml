apiVersion: v1
kind: Service
metadata:
  name: headway
spec:
  selector: { app.kubernetes.io/name: headway, app.kubernetes.io/component: router }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 8000, targetPort: http }
---
# How routers find the ranks of every group. They ask each scheduler whether it is ready.
apiVersion: v1
kind: Service
metadata:
  name: headway-schedulers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: headway, app.kubernetes.io/component: rank }
  ports:
    - { name: scheduler, port: 50100 }
