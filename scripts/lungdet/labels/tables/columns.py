"""The columns that a table of labels may have, and the other headings that each goes by."""

NEEDS = "a column that names the scan (seriesuid), the centre (coordX, coordY, coordZ) and a size (diameter_mm)"

NAMES = ("seriesuid", "file", "folder", "patient", "case")  # the first that is present names the scan
WORLD = ("coordX", "coordY", "coordZ")
PIXELS = ("column", "row", "slice")
CORNERS = ("x_min", "y_min", "z_min", "x_max", "y_max", "z_max")
SLICER = (("l", "p", "s"), ("r", "a", "s"))
# The first that is complete gives the position. Each has its convention, unless the key `coordinates` gives that.
POSITIONS: dict[tuple[str, ...], str | None] = {
    WORLD: None,
    PIXELS: "voxel",
    ("voxelX", "voxelY", "voxelZ"): "voxel",
    SLICER[0]: "lps",
    SLICER[1]: "ras",
    CORNERS: None,
}
# The first that is complete gives the size. Each has its factor to a diameter in mm, or to a volume in cubic mm.
SIZES: dict[tuple[str, ...], float] = {
    ("diameter_mm",): 1,
    ("width", "height", "depth"): 1,
    ("length", "width", "height"): 1,
    ("long_axis_mm", "short_axis_mm"): 1,
    ("diameter_cm",): 10,
    ("radius_mm",): 2,
    ("volume_mm3",): 1,
    ("volume_ml",): 1000,
    ("long_axis_mm",): 1,
    ("d",): 1,
    ("box_mm",): 1,  # in findings.csv, for a finding that was not measured
}
_OF_A_REVIEW = ("verdict", "status", "finding", "side", "row_key")
TEXT = (*NAMES, *_OF_A_REVIEW, "reader", "rejected", "type", "AnnotationID", "FindingID")
_OTHERS = ("label", "class", "agreement", "is_nodule", "Nodule", "probability", "visible", "defined")
ALL = tuple(dict.fromkeys([*TEXT, *_OTHERS, *(name for names in (*POSITIONS, *SIZES) for name in names)]))


def _in_mm(*headings: str) -> list[str]:
    return [f"{heading}{unit}" for heading in headings for unit in ("", "_mm")]


ALIASES = {
    "seriesuid": ["SeriesInstanceUID", "series_id", "scan_id", "uid", "scan", "LNDbID"],
    "file": ["filename", "path", "file_path", "ct_nifti_file"],
    "folder": ["directory"],
    "patient": ["PatientID"],
    "case": ["case_id", "image", "image_id", "image_path", "subject", "subject_id", "scan_number", "pid", "series"],
    **{f"coord{a}": _in_mm(a, f"coord{a}", f"center{a}", f"centre{a}", f"{a}center", f"world{a}") for a in "XYZ"},
    **{f"voxel{a}": [f"{a}_voxel", f"{a}_index", index] for a, index in zip("XYZ", "ijk", strict=True)},
    **{f"{a}_min": [f"min_{a}", f"{a}1"] for a in "xyz"},
    **{f"{a}_max": [f"max_{a}", f"{a}2"] for a in "xyz"},
    "column": ["col"],
    "slice": ["slice_number", "slice_no", "InstanceNumber"],
    "diameter_mm": ["diameter", "size_mm", *_in_mm("diam", "nodule_diameter", "nodule_size", "eq_diam"), "size"],
    "diameter_cm": ["size_cm"],
    "width": _in_mm("width", "w", "diameterX", "sizeX", "x_size", "sx", "dx"),
    "height": _in_mm("height", "h", "diameterY", "sizeY", "y_size", "sy", "dy"),
    "depth": _in_mm("depth", "diameterZ", "sizeZ", "z_size", "sz", "dz", "d"),
    "length": ["length_mm"],
    "d": ["d_mm"],
    "long_axis_mm": _in_mm("long_axis", "long_diameter", "max_diameter", "longest_diameter", "sct_long_dia"),
    "short_axis_mm": _in_mm("short_axis", "short_diameter", "min_diameter", "sct_perp_dia"),
    "radius_mm": ["radius"],
    "volume_mm3": ["volume", "vol", "vol_mm3"],
    "volume_ml": ["volume_cm3", "volume_cc"],
    "reader": ["RadID", "reader_id", "radiologist", "radiologist_id", "rater", "annotator", "observer"],
    "agreement": ["AgrLevel", "agreement_level", "n_readers", "num_readers", "votes"],
    "verdict": ["accepted"],
    "status": ["review", "decision"],
    "probability": ["score", "prob", "confidence"],
}
