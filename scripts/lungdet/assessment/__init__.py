"""Growth and Lung-RADS, on plain numbers."""
