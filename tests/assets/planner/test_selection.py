import pytest

from assets.planner.selection import Selection, partition_ranges
from pipeline import BadInput, load_experiment
from tests.helpers import TOY


def chosen(assets, partitions):
    return Selection(assets, partitions).nodes(load_experiment(TOY, ["dataset.shards=6"]))


def test_a_range_of_shards_brings_only_what_those_shards_need():
    per_shard = {(asset, shard) for asset in ("trajectories", "prompts", "hidden_states") for shard in "124"}
    assert chosen(["hidden_states"], "1-2, 4") == per_shard | {("ppo_policy", None)}


def test_an_arm_brings_every_shard_and_no_labels_that_it_does_not_use():
    nodes = chosen(["awr_policy"], "baseline")
    assert {key for asset, key in nodes if asset == "awr_policy"} == {"baseline/0", "baseline/1"}
    assert {asset for asset, _ in nodes} == {"ppo_policy", "trajectories", "returns", "awr_policy"}
    assert sum(asset == "returns" for asset, _ in nodes) == 6


@pytest.mark.parametrize(
    ("assets", "partitions", "field"),
    [
        (["hiden_states"], None, "assets"),
        (["prompts"], "4-6", "partitions"),
        (["prompts"], "3-1", "partitions"),
        (["prompts"], "", "partitions"),
        (["prompts", "report"], "1", "partitions"),
    ],
)
def test_a_choice_that_does_not_exist_is_refused(assets, partitions, field):
    with pytest.raises(BadInput) as caught:
        chosen(assets, partitions)
    assert caught.value.field == field


def test_partitions_are_shown_as_they_are_typed():
    assert partition_ranges(["0", "1", "2", "5"]) == "0-2,5"
    assert partition_ranges(["real/0", "real/1", "zero/1"]) == "real/0-1 zero/1"
