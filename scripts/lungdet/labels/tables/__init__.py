"""Tables as spreadsheets save them: their cells, their columns, and the ids that they retype."""
