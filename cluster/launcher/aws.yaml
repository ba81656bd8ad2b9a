# For `ray up`. Needs the image of ../Dockerfile in your registry, and a token: see docs/clusters.md.
cluster_name: dist-convert
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1  # That of your buckets.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: dist-convert:latest
  container_name: dist-convert
  run_options: ["--user root", "--env RAY_AUTH_MODE=token"]  # The launcher mounts files as root.

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # The driver runs here, and no actor.
    node_config:
      InstanceType: m6i.xlarge
  worker:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    node_config:
      InstanceType: c6in.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: ray-autoscaler-v1}  # The head's role, which can reach S3.

setup_commands: []
head_setup_commands: []
