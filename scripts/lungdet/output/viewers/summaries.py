"""How the viewer files name and describe a finding."""

from collections.abc import Sequence

from lungdet.records import Measurement, Result


def finding_name(result: Result, classes: Sequence[str], index: int) -> str:
    """Its class and its number in findings.csv, such as "nodule 2"."""
    return f"{classes[result.findings.labels[index]]} {result.numbers[index]}"


def measurement_of(result: Result, index: int) -> Measurement:
    """An empty one if the result was not measured."""
    return result.measurements[index] if result.measurements else Measurement()


def measurement_text(measurement: Measurement) -> str:
    """The values of findings.csv under its headings, then the note."""
    values = ", ".join(f"{name}={value}" for name, value in measurement.values().items() if value is not None)
    return ". ".join(filter(None, [values, measurement.note]))
