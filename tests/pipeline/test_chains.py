import pytest

from tests.pipeline import chains


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chains")


@pytest.mark.parametrize("seed", range(60))
def test_a_chain_of_resumes_and_changes_loses_repeats_and_leaks_nothing(folder, seed):
    chains.run_chain(folder, seed)
