"""Write and read run folders, and pass records on to the sinks."""
