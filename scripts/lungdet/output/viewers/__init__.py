"""Files for image viewers: masks, 3D Slicer markups, DICOM structured reports and segmentations."""
