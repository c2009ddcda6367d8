# A CPU head and up to 8 GPU workers on AWS, for `ray up cluster.yaml`. See docs/clusters.md.
# It is checked against Ray's schema, but has never been launched.
cluster_name: prefixscore
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: prefixscore
  run_options: ["--ulimit nofile=65536:65536"]

# torch 2.13 is built for CUDA 13, which needs NVIDIA's driver 580 or later. The image that Ray picks
# by itself is Ubuntu 18.04, so both node types name AWS's "Deep Learning Base OSS Nvidia Driver GPU
# AMI (Ubuntu 24.04)". EC2 resolves the name in any region. docs/clusters.md gives the sources.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it plans and coordinates; models run on the workers
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu_worker:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]

# Every node needs the token that `ray get-auth-token --generate` made on your machine.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

# Every list is spelled out: Ray's defaults install a nightly build and expose the dashboard.
initialization_commands: []
setup_commands:
  - >-
    pip install 'ray[data,serve]==2.61.0' torch==2.13.0 transformers==5.27.1
    pyarrow==27.0.0 typer==0.29.5 rich==15.0.0 chardet==6.0.0.post1
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
    --disable-usage-stats
