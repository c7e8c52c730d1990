"""What can be said of a graph, whichever front end has captured it."""
