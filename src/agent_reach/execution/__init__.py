"""How a call runs, and what the model reads afterwards."""
