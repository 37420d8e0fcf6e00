"""Result files, reports and viewer formats."""
