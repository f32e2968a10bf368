"""The updates of datasets: which rows they change, the graph on those rows, and the writes that end a call."""
