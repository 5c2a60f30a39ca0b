import pytest

from steptime import Serve, SteptimeError
from steptime.store.case_text import case_text
from steptime.store.records import decode_case


def serve(**fields):
    return Serve(model="qwen3-8b", **fields)


@pytest.mark.parametrize(
    ("fields", "gpus", "tensor_parallel"),
    [
        ({}, 1, 1),
        ({"gpus": 8}, 8, 8),
        ({"gpus": 8, "data_parallel": 2, "pipeline_parallel": 2}, 8, 2),
        ({"tensor_parallel": 2, "data_parallel": 4}, 8, 2),
    ],
)
def test_a_size_that_is_not_given_follows_from_the_others(fields, gpus, tensor_parallel):
    case = serve(**fields)
    assert (case.gpus, case.tensor_parallel) == (gpus, tensor_parallel)
    assert case.given().keys() == {"model", *fields}
    assert decode_case(case_text(case).stored, None).effective() == case.effective()


def test_one_layout_spelt_two_ways_is_one_workload():
    assert serve(gpus=4).effective() == serve(tensor_parallel=4).effective()


def test_all_replicas_count_towards_the_gpus():
    assert serve(gpus=8, replicas=3, prefill_replicas=2, prefill_data_parallel=4).total_gpus == 32
    assert serve(gpus=8, prefill_replicas=1).total_gpus == 16


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpus": 8, "tensor_parallel": 4}, "gpus is 8 for one replica, but tensor_parallel 4 x"),
        ({"gpus": 4, "data_parallel": 3}, "makes 3"),
        ({"gpus": 4, "expert_parallel": 8}, "expert_parallel 8 must divide the 4 GPUs"),
        ({"prefill_gpus": 4}, "give prefill_replicas too"),
        ({"prefill_replicas": 1, "prefill_gpus": 4, "prefill_tensor_parallel": 2}, "prefill_gpus is 4"),
        ({"rate": 5, "concurrency": 4}, "concurrency and rate both give the load"),
        ({"arrivals": "constant"}, "give rate too"),
        ({"trace": "day.csv", "prompt": 100}, "remove prompt"),
        ({"prefix_tokens": 600}, "a part of prompt"),
        ({"max_len": 600}, "raise max_len"),
        ({"acceptance": 80}, "acceptance cannot be 80"),
    ],
)
def test_a_contradiction_is_named(fields, message):
    with pytest.raises(SteptimeError, match=message):
        serve(**fields)
