"""outlines.csv and bland_altman.pdf: how the outlines agree with the reference's."""

from pathlib import Path

from lungdet.files import write_bytes
from lungdet.output.results import csv_table
from lungdet.scoring.evaluation import Evaluation

COLUMNS = ("scan_id", "nodule", "finding", "dice", "reference_mm3", "volume_mm3", "trained_on")


def write_agreement(output_dir: Path, evaluation: Evaluation) -> None:
    """Writes nothing without reference outlines."""
    from lungdet.output.report import charts  # matplotlib is slow to import, and detection does not need it

    if evaluation.metrics["outlines"] is None:
        return
    with csv_table(output_dir / "outlines.csv", COLUMNS) as add:
        for pair in evaluation.outlines:
            add([getattr(pair, column) for column in COLUMNS])
    write_bytes(output_dir / "bland_altman.pdf", charts.pdf(charts.bland_altman(evaluation)))
