"""A guarded update beside an unguarded one."""

from benchmarks import shapes
from benchmarks.contenders import backend
from benchmarks.running import print_table
from keras_adamtype import Adam
from keras_adamtype.selftest.timing import interleave

CASES = {"25M": shapes.LARGE, "CNN": shapes.CNN, "small tensors": shapes.SMALL}


def ratio(each: shapes.Shapes, seconds: float) -> str:
    steps = {str(on): backend.update(Adam(guard=on), each) for on in (True, False)}
    timings = interleave(steps, seconds, backend.wait)
    return timings["True"].over(timings["False"])


def main(seconds: float) -> None:
    row = ["Adam", *(ratio(each, seconds) for each in CASES.values())]
    print_table("Guarded over unguarded", ["", *CASES], [row])
