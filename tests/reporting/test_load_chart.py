from steptime import Result, Serve
from steptime.reporting.html.load import load_figures
from steptime.reporting.html.summaries import summarise_cases


def test_a_sweep_of_loads_is_one_curve_in_order_of_load_though_its_answers_vary():
    results = [
        Result(
            Serve(model="any", concurrency=clients, new_tokens=round(mean)),
            "imported",
            metrics={"tokens_per_s": rate, "tpot_ms": 1e3 * clients / rate, "ttft_p99_ms": 9.0 * clients},
            tags={"mean_prompt": 512.0, "mean_new_tokens": mean},
        )
        for clients, rate, mean in ((64, 1600, 201.5), (1, 100, 197.2), (128, 1280, 204.9))
    ]
    (tpot,), (ttft,) = (figure.views for figure in load_figures(summarise_cases(results)))
    points = tpot.spec["layer"][-1]["data"]["values"]
    assert [(point["x"], point["y"]) for point in points] == [(100, 10), (1600, 40), (1280, 100)]
    assert (tpot.label, ttft.label, len(tpot.legend)) == ("any, mean", "any, p99", 1)
    assert "predicted" not in tpot.caption
