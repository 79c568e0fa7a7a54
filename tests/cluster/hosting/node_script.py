"""One Ray node, until it is killed. `ray start` adds no second node to a cluster on loopback."""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import wait_for_node
from ray._private.utils import write_ray_address

settings = json.loads(sys.argv[1])
node = Node(RayParams(**settings), head="gcs_address" not in settings, spawn_reaper=False)
# As `ray start` does. Without it, a job is pointed at any Ray that runs on this machine.
write_ray_address(node.gcs_address, settings["temp_dir"])
wait_for_node(node.gcs_address, node.plasma_store_socket_name, timeout=120)
print("The node is up.", flush=True)
while True:
    signal.pause()
