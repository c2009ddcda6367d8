# The endpoint on a GPU cluster: `serve run serve/config.yaml` or `serve deploy serve/config.yaml`.
# prefixscore must be installed on every node.
proxy_location: HeadOnly

http_options:
  host: 127.0.0.1 # any other needs PREFIXSCORE_API_KEY on each node, or `no_key: true` in args
  port: 8000

applications:
  - name: prefixscore
    import_path: prefixscore.serve:build
    route_prefix: /
    args: # the flags of `prefixscore serve`, with _ in place of -
      model:
        - HuggingFaceTB/SmolLM2-135M
      max_queue: 256
    deployments:
      - name: Scorer
        ray_actor_options:
          num_cpus: 1
          num_gpus: 1
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 32 # enough to fill a batch, and well under max_queue
          upscale_delay_s: 10
          downscale_delay_s: 600 # a new replica must load the model and refill its cache
