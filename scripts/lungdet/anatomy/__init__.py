"""What a scan shows: its lungs, and whether it can be trusted. Nothing here imports torch."""
