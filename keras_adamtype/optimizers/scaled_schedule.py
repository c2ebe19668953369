"""A schedule that recovery has lowered, in a form that a `.keras` file can hold."""

from typing import Any

import keras


@keras.saving.register_keras_serializable(package="keras_adamtype")
class ScaledSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule: Any, factor: float) -> None:
        if isinstance(schedule, ScaledSchedule):
            schedule, factor = schedule.schedule, schedule.factor * factor
        self.schedule: Any = schedule
        self.factor: float = factor

    def __call__(self, step: Any) -> Any:
        return self.schedule(step) * self.factor

    def get_config(self) -> dict[str, Any]:
        schedule = keras.optimizers.schedules.serialize(self.schedule)
        return {"schedule": schedule, "factor": self.factor}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScaledSchedule":
        schedule = keras.optimizers.schedules.deserialize(config["schedule"])
        return cls(schedule, config["factor"])
