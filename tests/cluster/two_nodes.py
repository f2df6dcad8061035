"""A Ray cluster of two nodes on loopback. It prints its address, and ends with its input."""

import sys

from ray.cluster_utils import Cluster

from corpusmill._integrations.ray.executor import kept_to_this_machine

with kept_to_this_machine():
    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100_000_000}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        second = cluster.add_node(**node)
        print(cluster.address, flush=True)
        for _ in sys.stdin:  # a line kills the second node, and another takes its place
            cluster.remove_node(second, allow_graceful=False)
            second = cluster.add_node(**node)
            print("replaced", flush=True)
    finally:
        cluster.shutdown()
