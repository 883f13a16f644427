"""The planner on Helix's published data. Timed goals are in benchmarks/planning."""

import pytest

from benchmarks.planning.cases import FLOWS, GEO, HELIX, HETERO, LENGTHS, SINGLE, SINGLE_30B, SMALL
from benchmarks.planning.catalogue import median_errors

pytestmark = pytest.mark.usefixtures("shared")


@pytest.mark.parametrize(
    ("case", "method", "flow"),
    [(case, "helix", figures[0]) for case, figures in FLOWS.items()]
    + [
        (SINGLE, "petals", 952.11),
        (GEO, "petals", 952.11),
        (HETERO, "petals", 3292.24),
        (GEO, "swarm", 616.38),
    ],
)
def test_published_layouts_have_their_published_flows(case, method, flow):
    assert case.flow("--from", case.layout(method))["flow_tokens_per_s"] == pytest.approx(flow, abs=0.01)


@pytest.mark.parametrize(
    ("case", "method", "flow"),
    [
        (SINGLE, "swarm", 757.85),
        (HETERO, "swarm", 4892.24),
        (SINGLE_30B, "swarm", 889.83),
        (SINGLE, "homogeneous", 531.70),
    ],
)
def test_baselines_make_the_published_flows(case, method, flow):
    assert case.flow("--method", method)["flow_tokens_per_s"] == pytest.approx(flow, abs=0.01)


def test_the_search_proves_single24_optimal():
    found = SINGLE.flow("--time-limit", "60s")
    assert found["optimal"]
    assert found["flow_tokens_per_s"] == pytest.approx(2045.64, abs=0.01)


def test_a_chain_across_the_one_fast_link_is_found(plan):
    cluster = HELIX.parent / "cases" / "planning" / "two-regions.ini"
    found = plan(
        cluster, "--model", "llama2-70b", *HETERO.capacities, "--objective", "flow", "--time-limit", "2s"
    )
    assert found["flow_tokens_per_s"] >= 3342


def test_a_search_that_converges_depends_on_its_seed_alone():
    first, second = (SMALL.flow("--time-limit", "100s", "--seed", 7) for _ in range(2))
    assert first["nodes"] == second["nodes"]
    assert first["flow_tokens_per_s"] >= 286.58


def test_a_written_plan_scores_the_same(plan):
    inputs = (*SMALL.inputs, *LENGTHS, "--time-limit", "100s")
    found = plan(*inputs, "-o", "plan.json")
    scored = plan(*inputs, "--from", "plan.json")
    assert found["predicted"]["simulated"]
    assert (scored["predicted"], scored["edges"]) == (found["predicted"], found["edges"])


def test_the_catalogue_predicts_a_model_it_was_not_fitted_to():
    errors = median_errors("llama1_30b")
    assert max(max(errors[device]) for device in ("A100", "L4", "T4", "V100")) <= 0.25


def test_the_capacities_of_a_plan_do_not_weigh_its_simulated_routes(tmp_path):
    GEO.flow("--method", "petals", "-o", tmp_path / "plan.json")
    unasked, asked = (GEO.served(tmp_path / "plan.json", *flags) for flags in ((), GEO.capacities))
    assert unasked > 1.2 * asked
