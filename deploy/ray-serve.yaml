# serve run deploy/ray-serve.yaml
# docs/replicas.md explains it.
http_options:
  host: 127.0.0.1  # 0.0.0.0 opens it to the network.
  port: 3000

applications:
  - name: fp8-server
    import_path: fp8_server.replicas:build
    route_prefix: /
    args:  # The flags of `fp8-server serve`.
      model-id: HuggingFaceTB/SmolLM2-135M-Instruct
      quantize: fp8
      num-shard: 1  # GPUs for each replica. Add `device: cpu` to use none.
      max-concurrent-requests: 128
    deployments:
      - name: Replica
        autoscaling_config:
          min_replicas: 2
          max_replicas: 4
          target_ongoing_requests: 64  # Below max-concurrent-requests, or load is refused before replicas are added.
        logging_config:
          enable_access_log: false
