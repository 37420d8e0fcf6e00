"""The 3D RetinaNet: its layers, loss and weights file, and running it over a volume."""
