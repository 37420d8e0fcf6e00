"""The review page: a local server for a folder of results, and reviewed.csv."""
