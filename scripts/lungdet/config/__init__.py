"""A MONAI config as lungdet reads it: its keys, its ids and its parts."""
