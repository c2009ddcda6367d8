# A CPU head and up to 8 GPU workers on AWS, for `ray up cluster.yaml`. See docs/clusters.md.
# Its roles come from cluster-roles.yaml. It is tested against a mock of AWS, and has never been launched.
cluster_name: prefixscore
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token # `ray up` makes a token in ~/.ray/auth_token, and gives it to every node

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: prefixscore
  run_options: ["--ulimit nofile=65536:65536", "--env HF_TOKEN_PATH=/home/ray/hf_token"]

# torch 2.13 is built for CUDA 13, which needs NVIDIA's driver 580 or later. The image that Ray picks
# by itself is Ubuntu 18.04, so both node types name AWS's "Deep Learning Base OSS Nvidia Driver GPU
# AMI (Ubuntu 24.04)". EC2 resolves the name in any region. docs/clusters.md gives the sources.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it plans and coordinates; models run on the workers
    node_config:
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: prefixscore-head}
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu_worker:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: prefixscore-worker}
      ImageId: *image
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]

# For a gated or private model, run `hf auth login` and take the # from the second line.
file_mounts: {
  # ~/hf_token: ~/.cache/huggingface/token
}

# Every list is spelled out: Ray's defaults install a nightly build and expose the dashboard.
initialization_commands: []
setup_commands:
  - >-
    pip install 'ray[data,serve]==2.61.0' torch==2.13.0 transformers==5.27.1 boto3==1.45.9
    chardet==6.0.0.post1 duckdb==2.0.1 fastapi==0.169.1 fsspec==2026.9.0 matplotlib==3.11.2
    numpy==2.3.5 pillow==13.0.0 psutil==7.2.2 pyarrow==27.0.0 pydantic==2.14.4 rich==15.0.0
    safetensors==0.8.0 scipy==1.17.1 typer==0.30.1
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
    --disable-usage-stats
