"""One AMSGrad update, on each kind of variables."""

from benchmarks import shapes
from benchmarks.contenders import BACKEND, OPTIMIZERS, amsgrads, backend
from benchmarks.running import print_table
from keras_adamtype.selftest.timing import Step, interleave

# It reads the gradient, and reads and writes the weights, m, v and v̂.
PASSES = 9


def compare(title: str, steps: dict[str, Step], seconds: float) -> None:
    timings = interleave(steps, seconds, backend.wait)
    stream = timings.pop("stream", None)
    peers = [name for name in timings if not name.startswith("ours,")]
    header = ["", "ms", *(f"over {peer}" for peer in peers), "first call, s"]
    rows = [
        [name, t.milliseconds(), *(t.over(timings[p]) for p in peers)]
        + [f"{t.first_call:.1f}"]
        + ([f"{stream.median / 3 * PASSES / t.median:.0%}"] if stream else [])
        for name, t in timings.items()
    ]
    print_table(title, header + (["of bandwidth"] if stream else []), rows)


def main(seconds: float) -> None:
    cases = {"MNIST CNN": shapes.CNN, "200 small tensors": shapes.SMALL}
    for title, each in cases.items():
        makers = amsgrads(compiled=each is shapes.CNN)
        compare(title, {name: make(each) for name, make in makers.items()}, seconds)

    for each in [shapes.LARGE] + [shapes.HUGE] * (backend.gpu_peak() is not None):
        makers = {**amsgrads(compiled=True), "stream": backend.stream}
        steps = {name: make(each) for name, make in makers.items()}
        compare(f"{shapes.size(each) / 1e6:.0f}M parameters", steps, 3 * seconds)

    if BACKEND == "tensorflow":
        eager = {
            k: backend.update(f(), shapes.CNN, True) for k, f in OPTIMIZERS.items()
        }
        compare("MNIST CNN, eager loop", eager, seconds)
        # On the other back ends Keras gives an Embedding a dense gradient.
        sparse = {
            name: backend.sparse_update(make(), shapes.EMBEDDING)
            for name, make in OPTIMIZERS.items()
        }
        compare("Embedding, sparse gradient", sparse, seconds)
