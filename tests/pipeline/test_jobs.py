import pytest

from prostate_mil.errors import InputError
from prostate_mil.pipeline.jobs import select_shard


@pytest.mark.parametrize("indices", [(0, 1, 2), (1, 2, 3)])
def test_select_shard_assigns_each_job_once(indices):
    shards = [select_shard(range(10), f"{index}/3") for index in indices]
    assert sorted(job for shard in shards for job in shard) == list(range(10))


@pytest.mark.parametrize("shard", ["4/3", "0/0", "2", "-1/3"])
def test_select_shard_rejects_invalid_shard(shard):
    with pytest.raises(InputError, match="I/N"):
        select_shard(range(10), shard)
