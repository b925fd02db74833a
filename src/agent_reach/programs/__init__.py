"""Code mode: programs that call tools. They run in a sandbox, and go on after a pause or a crash."""
