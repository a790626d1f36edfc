from resources.runtime.progress import Throughput


def test_the_rate_leaves_out_resumed_work_and_the_first_slow_advance():
    throughput = Throughput(total=10_000, unit="steps", done=1000)
    assert throughput.advance(500, now=60) == "1,500/10,000 steps"
    assert throughput.advance(500, now=65) == "2,000/10,000 steps, 100/s, 0:01:20 left"
