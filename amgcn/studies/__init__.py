"""Studies of many runs (tune, compare and reproduce), with their records, tables and figures."""
