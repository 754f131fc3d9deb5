"""The public view of a run folder and of sinks. A run store plugin reads and writes the files."""
