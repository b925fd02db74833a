"""How good is this catalogue? Measures of routing, and what to change in the tools."""
