"""A made-up body of /cluster, for sizes and states that a test cannot start."""

import itertools
import time

HOSTILE_NAME = '<img src=x onerror="window.injected=1">\\'


def sample_cluster(machines):
    """Chains of at most 14 machines over 80 layers, and a spare."""
    chains = -(-machines // 14)
    length = machines // chains
    nodes, links = [], []
    for chain in range(chains):
        names = [f"rack{chain}-host{i}" for i in range(length)]
        for i, name in enumerate(names):
            node = {"name": name, "layers": [80 * i // length, 80 * (i + 1) // length], "state": "serving"}
            node |= {
                "device": "cpu",
                "kernels": "AVX2",
                "threads": 8,
                "memory_bytes": 16e9,
                "weight_bytes": 7e9,
            }
            node |= {
                "tokens_processed": 9000,
                "tokens_per_s": 120.5,
                "kv_blocks": 1000,
                "kv_blocks_used": 70 * i,
            }
            node |= {
                "busy_s": 50 + 3 * i,
                "idle_s": 40 - 2 * i,
                "harvested_s": 10 * (i == 0),
                "bottleneck": i == 2,
            }
            nodes.append(
                node | {"side_tasks": [{"name": "resize", "state": "running", "steps": 512}] * (i == 0)}
            )
        for start, end in itertools.pairwise([None, *names, None]):
            rates = {
                "flow_tokens_per_s": 200,
                "tokens_per_s": 120.5,
                "latency_s": 0.002,
                "bytes_per_s": 1.25e8,
            }
            links.append({"from": start, "to": end, "bottleneck": False} | rates)
    nodes.append(
        {"name": HOSTILE_NAME, "layers": None, "state": "spare", "reason": "it would slow the others"}
    )
    return {
        "model": "owner/model",
        "state": "serving",
        "layers": 80,
        "context": 4096,
        "uptime_s": 100,
        "join_command": "millrace worker --join 127.0.0.1:7070",
        "predicted": {"decode_tokens_per_s": 130.0, "current_load_tokens_per_s": 90.0},
        "measured": {"decode_tokens_per_s": 120.5},
        "requests": {"running": 12, "waiting": 3, "resumed": 2, "preempted": 0},
        "nodes": nodes,
        "links": links,
        "events": [{"time": time.time() - 30, "kind": "lost", "worker": "attic", "detail": "no heartbeat"}],
    }
