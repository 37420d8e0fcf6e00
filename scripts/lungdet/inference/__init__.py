"""From a scan to its result: windows, the detector, the cohort loop and the evaluator."""
