"""Exact top-k search. Small copies of a table's runs give candidates, and the ordinary lookup gives their true rows."""
