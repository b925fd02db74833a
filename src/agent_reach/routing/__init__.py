"""Which tools fit a request, within the budget."""
