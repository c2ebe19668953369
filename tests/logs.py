"""Reads logs the way TensorBoard does, with none of our code."""

from tensorboard.backend.event_processing.plugin_event_accumulator import (
    EventAccumulator,
)
from tensorboard.util.tensor_util import make_ndarray


class Logs:
    def __init__(self, folder):
        self.events = EventAccumulator(str(folder), size_guidance={"tensors": 0})
        self.events.Reload()
        self.tags = set(self.events.Tags()["tensors"])

    def steps(self, tag="sum/step_energy"):
        return [event.step for event in self.events.Tensors(tag)]

    def values(self, tag):
        return [make_ndarray(event.tensor_proto) for event in self.events.Tensors(tag)]

    def last(self, tag):
        return self.values(tag)[-1].item()

    def description(self, tag):
        return self.events.SummaryMetadata(tag).summary_description
