"""Files for image viewers: 3D Slicer markups and DICOM structured reports."""
