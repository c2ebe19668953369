"""What the monitor writes beyond the logger's charts: findings, probes, recoveries."""

from keras_adamtype.diagnosis.summary import Diagnosis
from keras_adamtype.records import markup
from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.markup import escape
from keras_adamtype.records.point import Point
from keras_adamtype.terms.charts import add_status


def add_recovery(writer: EventWriter, point: Point) -> None:
    """Chart the point's latest recovery, and list them all as text."""
    recovery, lost = point.recoveries[-1], point.lost
    meaning = "The updates that recovery has undone so far. Each chart counts them too."
    writer.scalar("recovery/lost_updates", lost, meaning)
    if recovery.learning_rate:
        meaning = (
            "The rate, or a schedule's peak, that recovery has lowered the run to."
        )
        writer.scalar("recovery/learning_rate", recovery.learning_rate, meaning)
    # TensorBoard may keep only ten texts of a tag, but always the last.
    text = "\n\n".join(escape(str(each)) for each in reversed(point.recoveries))
    writer.text("Recoveries", text, "The times that the run went back, latest first.")


def add_signal(writer: EventWriter, diagnosis: Diagnosis) -> None:
    """Add the picture of the linear probes' scores, if there are any."""
    if png := diagnosis.picture:
        writer.image("signal_by_layer", png, f"{markup.TITLE}, from 0 to 1.")


def add_diagnosis(writer: EventWriter, diagnosis: Diagnosis, point: Point) -> None:
    """Write the findings and the status as text."""
    if diagnosis.examined or diagnosis.findings or diagnosis.hints:
        parts = [f"**{escape(diagnosis.summary)}**"]
        parts += [] if diagnosis.findings else [diagnosis.progress]
        for each in diagnosis.findings + diagnosis.hints:
            heading, message = escape(each.heading), escape(each.message)
            parts += [f"**{heading}** {message}", escape(each.advice)]
            if each.kind == "non_finite" and each.layers:
                writer.text("non_finite_gradient", message, "Where it first broke.")
        writer.text("Findings", "\n\n".join(parts), "What is wrong, and what to do.")
    add_status(writer, diagnosis, point)
