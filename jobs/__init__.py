"""One thin file a command. Each imports its engine only when it is called."""
