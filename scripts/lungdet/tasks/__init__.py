"""What each task does from start to end. `task_table.py` lists them."""
