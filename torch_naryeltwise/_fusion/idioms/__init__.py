"""Each idiom turns the ways in which models spell something into the one that the rules read."""
