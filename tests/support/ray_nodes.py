"""Runs a two-node Ray cluster on loopback. Prints its address, and exits when stdin is closed.

With the argument `delayed`, the first node has no CPU, and the second joins after a line is read from stdin.
"""

import sys

from blindprobe.engine.workers.cluster import configure_loopback_ray

with configure_loopback_ray():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    node_options = {"include_dashboard": False, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    should_delay_worker_node = sys.argv[1:] == ["delayed"]
    try:
        for cpu_count in [0] if should_delay_worker_node else [1, 1]:
            cluster.add_node(num_cpus=cpu_count, **node_options)
        print(cluster.address, flush=True)
        if should_delay_worker_node and sys.stdin.readline():
            cluster.add_node(num_cpus=1, **node_options)
        sys.stdin.read()
    finally:
        cluster.shutdown()
