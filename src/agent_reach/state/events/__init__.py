"""What has happened, and the counts over it."""
