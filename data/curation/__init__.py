"""What vision models tell about a dataset: the rules, which need no torch."""
