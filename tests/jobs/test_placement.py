import pytest

from jobs.run.placement import Node, choose_placement
from pipeline.config.resources import Resources
from pipeline.core.errors import UsageError

LAPTOP, CLUSTER = [Node(8, 0)], [Node(4, 0), Node(32, 8), Node(32, 8)]


@pytest.mark.parametrize(
    ("asked", "nodes", "expected"),
    [
        ({}, LAPTOP, (2, False, 4)),
        ({"workers": 3}, LAPTOP, (3, False, 2)),
        ({"workers": 2, "engine": "torch"}, LAPTOP, (1, False, 8)),
        ({"workers": {"min": 4, "max": 64}}, CLUSTER, (16, True, 4)),
        ({"workers": {"max": 3}}, LAPTOP, (3, False, 2)),
        ({}, CLUSTER, (16, True, 4)),
        ({"workers": 2, "device": "cpu"}, CLUSTER, (2, False, 32)),
    ],
)
def test_workers_take_the_gpus_or_share_the_cores(asked, nodes, expected):
    placement = choose_placement(Resources(**asked), nodes)
    assert (placement.workers, placement.gpu, placement.cpus) == expected


@pytest.mark.parametrize(
    ("asked", "nodes", "message"),
    [
        ({"workers": 17}, CLUSTER, "17 GPUs, and Ray has 16"),
        ({"workers": {"min": 17, "max": 32}}, CLUSTER, "17 GPUs"),
        ({"gpu": "h100"}, LAPTOP, "Ray has 0"),
        ({"device": "gpu"}, LAPTOP, "Ray has 0"),
        ({"workers": 9}, LAPTOP, "9 workers.*room for 8"),
    ],
)
def test_more_than_the_cluster_has_is_refused_with_the_shortfall(asked, nodes, message):
    with pytest.raises(UsageError, match=message):
        choose_placement(Resources(**asked), nodes)
