"""Everything that ships with optap, found through entry points as any other plugin is."""
