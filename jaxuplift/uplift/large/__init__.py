"""The cross-fit of a table that is not in memory: functions from a sample, sums from all rows."""
