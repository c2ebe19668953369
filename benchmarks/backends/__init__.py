"""Per back end: a training loop's call to an optimizer, and the native peers.

Each module offers `update(optimizer, shapes)`, which returns a step to time; `PEERS`,
which make such a step from shapes alone; `stream(shapes)`, a step of three passes over
memory; `wait()`; and `gpu_peak()`, in bytes, or None on a CPU.
"""
