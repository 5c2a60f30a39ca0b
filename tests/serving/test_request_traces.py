import pytest

from steptime import SteptimeError
from steptime.formats.request_traces import read_trace

SAME_REQUESTS = {
    "own.csv": "arrival_s,prompt,new_tokens\n11.5,700,9\n10,600,20\n",
    "german.csv": "\ufeffarrival_s;prompt;new_tokens\r\n10;600;20\r\n11,5;700;9\r\n",
    "own.jsonl": '{"arrival_s":0,"prompt":600,"new_tokens":20}\n{"arrival_s":1.5,"prompt":700,"new_tokens":9}\n',
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2024-01-31 23:59:59.2500000,600,20\n2024-02-01 00:00:00.7500000,700,9\n",
    "burstgpt.csv": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,A,600,20,620,API log\n6,A,50,0,50,API log\n6.5,A,700,9,709,API log\n",
    "mooncake.jsonl": '{"timestamp":0,"input_length":600,"output_length":20,"hash_ids":[0,1]}\n'
    '{"timestamp":1500,"input_length":700,"output_length":9,"hash_ids":[0,2]}\n',
}


def read(tmp_path, text, name="trace.csv", most=100):
    (tmp_path / name).write_bytes(text.encode())
    return read_trace(tmp_path / name, most)


@pytest.mark.parametrize("name", SAME_REQUESTS)
def test_every_format_gives_the_same_requests(tmp_path, name):
    load, empty_rows = read(tmp_path, SAME_REQUESTS[name], name)
    assert (load.arrival_us.tolist(), load.prompt.tolist(), load.new_tokens.tolist()) == (
        [0, 1.5e6],
        [600, 700],
        [20, 9],
    )
    assert empty_rows == (1 if name == "burstgpt.csv" else 0)
    assert list(load.blocks) == ([[0, 1], [0, 2]] if name == "mooncake.jsonl" else [])


def test_only_the_requests_asked_for_are_read(tmp_path):
    text = "arrival_s,prompt,new_tokens,prefix_tokens\n0,600,20,512\n1,700,9,\nbroken\n"
    assert read(tmp_path, text, most=2).load.cached.tolist() == [512, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,input,output\n0,1,1\n", "A trace has the columns arrival_s"),
        ("arrival_s,prompt,new_tokens\n0,5,5\n1,many,5\n", "line 3: column prompt"),
        ("arrival_s,prompt,new_tokens\n0,5,-5\n", "new_tokens is -5"),
        ("arrival_s,prompt,new_tokens\n0,NaN,5\n", "prompt is not a number"),
        ("arrival_s,prompt,new_tokens\n,5,5\n", "arrival_s is empty"),
        ("arrival_s,prompt,new_tokens\ninf,5,5\n", "arrival_s"),
        ("arrival_s,prompt,new_tokens\n0,5,0\n", "no request with both"),
        ("arrival_s,prompt,new_tokens,prefix_tokens\n0,5,5,6\n", "a part of the prompt"),
        ('{"timestamp":0,"input_length":6,"output_length":2,"hash_ids":[[1]]}', "hash_ids"),
    ],
)
def test_a_bad_trace_names_its_fault(tmp_path, text, message):
    with pytest.raises(SteptimeError, match=message):
        read(tmp_path, text)
