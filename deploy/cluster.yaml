# An autoscaling cluster on AWS, for Ray's cluster launcher. Name your images and machine image below, then:
#   mkdir -p ~/.ray && (umask 077; test -s ~/.ray/auth_token || openssl rand -hex 32 > ~/.ray/auth_token)
#   ray up deploy/cluster.yaml
#   ray dashboard deploy/cluster.yaml    # Keep it open: it brings the head's port 8265 to this machine.
#   covey submit --address http://127.0.0.1:8265 -- train dqn CartPole-v1 --actors 16 --device cuda \
#     --wait-for-resources 900 --dir s3://my-bucket/runs/a
cluster_name: covey
max_workers: 9
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: covey:cpu
  container_name: covey
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # Keeps workers away from the driver.
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image ami-00000000000000000  # An Ubuntu image with Docker and NVIDIA's driver and toolkit.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150}
  learner:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 1, GPU: 1}  # The learner's own CPU, which leaves none for an actor.
    docker:
      worker_image: covey:cuda
      worker_run_options: ["--gpus all"]  # The launcher picks NVIDIA's runtime, but hands it no GPU.
    node_config:
      InstanceType: g6.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
  actors:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}  # A run outlives the loss of a node.

# The token travels as a file, so it is in no command and no log.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

# The image has everything. Left out, these would install Ray again.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
