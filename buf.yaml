version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    - SERVICE_SUFFIX # The public service is headway.v1.Inference.
  ignore_only:
    # The internal protos have a comment only where a name does not say it all.
    COMMENTS:
      - protos/headway/v1/batch.proto
      - protos/headway/v1/exchange.proto
      - protos/headway/v1/sampling.proto
      - protos/headway/v1/scheduler.proto
      - protos/headway/v1/transfer.proto
      - protos/headway/v1/worker.proto
    # A link between two workers is symmetric: both ends send the same messages.
    RPC_REQUEST_RESPONSE_UNIQUE: [protos/headway/v1/exchange.proto]
    RPC_REQUEST_STANDARD_NAME: [protos/headway/v1/exchange.proto]
    RPC_RESPONSE_STANDARD_NAME: [protos/headway/v1/exchange.proto]
breaking:
  use:
    - FILE
