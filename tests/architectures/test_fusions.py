"""Our CPU kernels take over the operators that they should.

A fusion matches the order of llama.cpp's nodes. A new llama.cpp can stop one from matching, which changes no
result and only costs speed. So this pins what is left for ggml to compute in each model's six layers.
"""

import re

import pytest

from tests.architectures.models import KINDS, write_model
from tests.serving.cluster import Cluster
from tests.serving.streams import Stream

ROUTER = "CLAMP=6 DIV=6 SOFT_MAX=6 SUM_ROWS=6"
# Most of the additions and products are the biases and scales that these random models give every matrix.
LEFT_TO_GGML = {
    "dense": "ADD=54 GET_ROWS=3 MUL=42 SET_ROWS=12",
    "experts": f"{ROUTER} ADD=30 GET_ROWS=27 MUL=42 REPEAT=18 SET_ROWS=12",
    "delta-net": f"{ROUTER} ADD=30 CONT=3 CPY=6 FILL=6 GET_ROWS=24 MUL=72 REPEAT=12 RMS_NORM=6 SCALE=6"
    " SET_ROWS=6 SIGMOID=12 SILU=3 SOFTPLUS=3",
}


@pytest.mark.parametrize("kind", LEFT_TO_GGML)
def test_only_these_operators_are_left_to_ggml(kind, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.variables = {"MILLRACE_LOG": "debug"}
        cluster.serve(write_model(tmp_path, KINDS[kind], quantized=True), "--workers", 1, "--threads", 1)
        Stream(cluster, list(range(1, 9)), 4).result()
        if "Millrace" not in cluster.nodes()["local-0"]["kernels"]:
            pytest.skip("this processor has none of our kernels")
        decode_step = re.findall("the rewritten graph has these operators:(.*)", cluster.coordinator.log)[-1]
    left = [operator for operator in decode_step.split() if not operator.startswith("CUSTOM=")]
    assert sorted(left) == sorted(LEFT_TO_GGML[kind].split())
