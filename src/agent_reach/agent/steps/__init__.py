"""From one step of a plan to a tool and its arguments."""
