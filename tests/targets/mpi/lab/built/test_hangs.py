import pytest

from tests.jobs import hangs

pytestmark = pytest.mark.lab


@pytest.mark.parametrize("fault", [pytest.param("stuck", marks=pytest.mark.core), "skipped", "slow"])
def test_the_rank_that_holds_up_the_others_is_named(tmp_path, fault):
    assert hangs.assert_named(["--lab"], tmp_path, "mpi4py", fault) == "node2"
