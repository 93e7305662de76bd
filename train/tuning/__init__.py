"""`tune`: a search for settings (`space`), whose trials are kept in a folder that processes share (`study`)."""
